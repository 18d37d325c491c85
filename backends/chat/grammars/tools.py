"""The grammar of one tool's arguments. A strict tool's schema is enforced or refused; of another's,
all that can be."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from backends.chat.formats.notation import Keywords, Tags
from backends.chat.formats.patterns import GAP
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.grammars.lark import Rules, either, matching
from backends.chat.grammars.relaxing import HARMLESS, Relaxer, closed_parameters
from backends.chat.grammars.tags import TagGrammar
from backends.chat.grammars.values import RAW, Key, ValueGrammar
from backends.chat.parsing.parameters import Parameters
from backends.chat.schemas import (
    MALFORMED,
    OTHERS_WAIT,
    Schema,
    TangledSchemaError,
    kinds_of,
    parts_of,
)
from backends.contract.errors import RequestError, one_line

_KEYWORD = r"[^\s=)][^=\n]*"


class ToolRule(NamedTuple):
    rule: str
    parameters: Parameters
    # The keywords that it does not enforce.
    relaxed: set[str]


class _UnenforceableError(Exception):
    """Says why a schema gets no rule."""


def tool_rule(
    rules: Rules,
    function: Mapping[str, Any],
    form: ToolFormat,
    problem: Callable[[str], str],
    *,
    is_careful: bool,
) -> ToolRule:
    """`problem` says why llguidance refuses a grammar, or nothing. With `is_careful`, it is also
    asked about our own rules, which doubles the time."""
    is_strict = function.get("strict")
    relaxer = Relaxer(closed_parameters(function.get("parameters")), problem)
    relaxer.restate()
    writer = _Writer(rules, form, relaxer, problem if is_careful else None)
    try:
        return writer.strictly() if is_strict else writer.leniently()
    except _UnenforceableError as cause:
        tool = f"{'strict ' if is_strict else ''}tool {function['name']}"
        message = f"the parameters of the {tool} cannot be enforced: {cause}"
        raise RequestError(message, param="tools") from None


@dataclass(frozen=True)
class _Writer:
    rules: Rules
    form: ToolFormat
    relaxer: Relaxer
    # If given, it is asked about the tool's rules alone before they join the others.
    problem: Callable[[str], str] | None

    def strictly(self) -> ToolRule:
        for part in parts_of(self.relaxer.schema):
            if "required" in part:
                part[OTHERS_WAIT] = True
        found = self._checked(self.relaxer.schema)
        if lost := found.relaxed - HARMLESS:
            raise _UnenforceableError(f"this model's format cannot express {min(lost)}")
        return found

    def leniently(self) -> ToolRule:
        self.relaxer.relax()
        self.relaxer.schema[OTHERS_WAIT] = True
        try:
            return self._checked(self.relaxer.schema)
        except _UnenforceableError:
            return self._checked(_outline(self.relaxer.schema))._replace(relaxed={"parameters"})

    def _checked(self, schema: Schema) -> ToolRule:
        if cause := self.relaxer.problem(schema):
            raise _UnenforceableError(cause)
        try:
            if self.problem:
                alone = Rules()
                grammar = alone.grammar("tool", self._write(alone, schema).rule)
                if cause := self.problem(json.dumps({"grammars": [grammar]})):
                    raise _UnenforceableError(cause)
            with self.rules.all_or_none():
                return self._write(self.rules, schema)
        except MALFORMED as error:
            cause = f"this model's format cannot express its {one_line(error)[:200]}"
            raise _UnenforceableError(cause) from None

    def _write(self, rules: Rules, schema: Schema) -> ToolRule:
        parameters = Parameters.of(schema)
        arguments = self.form.arguments
        values = ValueGrammar(rules, schema, arguments.values, self.relaxer.problem)
        if isinstance(arguments, Tags):
            tagged = TagGrammar(values, arguments, parameters, self.form.after_a_call)
            ways = list(map(tagged.arguments, _objects(values, schema)))
        elif isinstance(arguments, Keywords):
            ways = [values.object(each, "(", ")", _keyword) for each in _objects(values, schema)]
        else:
            ways = [values.value(schema)]
        if not any(ways):
            raise TangledSchemaError("parameters")
        rule = rules.rule(either(filter(None, ways)))
        return ToolRule(rule, parameters, values.relaxed | self.relaxer.relaxed)


def _objects(values: ValueGrammar, schema: Schema) -> list[Schema]:
    options = [each for each in values.options.of(schema) if "object" in kinds_of(each)]
    if any("enum" in each for each in options):
        raise TangledSchemaError("enum")
    return options


def _keyword(key: Key) -> str:
    if key.name is not None and not re.fullmatch(_KEYWORD, key.name):
        raise TangledSchemaError("properties")
    return f'({key.terminal(RAW)} & {matching(_KEYWORD)}) "=" {matching(GAP)}'


def _outline(schema: Schema) -> Schema:
    """The arguments' names and types, and which are required."""
    required = schema.get("required")
    parameters = Parameters.of(schema)
    named = parameters.named.items()
    return {
        "type": "object",
        "properties": {name: {"type": sorted(each.kinds)} for name, each in named},
        "required": list(map(str, required)) if isinstance(required, list) else [],
        "additionalProperties": {"type": sorted(parameters.others.kinds)},
    }
