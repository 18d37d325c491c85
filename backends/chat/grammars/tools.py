"""The grammar of one tool's arguments.

A strict tool's schema is enforced or refused. Of another's, as much is enforced as can be.
"""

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
    UnsupportedSchemaError,
    subschemas,
    types_of,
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
    tool_format: ToolFormat,
    problem: Callable[[str], str],
    *,
    is_careful: bool,
) -> ToolRule:
    """Add the rules for a tool's arguments.

    `problem` says why llguidance refuses a grammar, or nothing. With `is_careful`, it is also asked
    about our own rules, which doubles the time.
    """
    is_strict = function.get("strict")
    relaxer = Relaxer(closed_parameters(function.get("parameters")), problem)
    relaxer.restate()
    writer = _Writer(rules, tool_format, relaxer, problem if is_careful else None)
    try:
        return writer.strictly() if is_strict else writer.leniently()
    except _UnenforceableError as cause:
        kind = "strict tool" if is_strict else "tool"
        message = f"the parameters of the {kind} {function['name']} cannot be enforced: {cause}"
        raise RequestError(message, param="tools") from None


@dataclass(frozen=True)
class _Writer:
    rules: Rules
    tool_format: ToolFormat
    relaxer: Relaxer
    # If given, it is asked about the tool's rules alone before they join the others.
    problem: Callable[[str], str] | None

    def strictly(self) -> ToolRule:
        for part in subschemas(self.relaxer.schema):
            if "required" in part:
                part[OTHERS_WAIT] = True
        written = self._checked(self.relaxer.schema)
        if lost := written.relaxed - HARMLESS:
            raise _UnenforceableError(f"this model's format cannot express {min(lost)}")
        return written

    def leniently(self) -> ToolRule:
        self.relaxer.relax()
        self.relaxer.schema[OTHERS_WAIT] = True
        try:
            return self._checked(self.relaxer.schema)
        except _UnenforceableError:
            outline = self._checked(_outline(self.relaxer.schema))
            return outline._replace(relaxed={"parameters"})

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
        arguments = self.tool_format.arguments
        values = ValueGrammar(rules, schema, arguments.values, self.relaxer.problem)
        if isinstance(arguments, Tags):
            tagged = TagGrammar(values, arguments, parameters, self.tool_format.after_a_call)
            alternatives = list(map(tagged.arguments, _objects(values, schema)))
        elif isinstance(arguments, Keywords):
            alternatives = [
                values.object(option, "(", ")", _keyword) for option in _objects(values, schema)
            ]
        else:
            alternatives = [values.value(schema)]
        if not any(alternatives):
            raise UnsupportedSchemaError("parameters")
        rule = rules.rule(either(filter(None, alternatives)))
        return ToolRule(rule, parameters, values.relaxed | self.relaxer.relaxed)


def _objects(values: ValueGrammar, schema: Schema) -> list[Schema]:
    """Return those options of a schema that may be objects."""
    options = [option for option in values.options.of(schema) if "object" in types_of(option)]
    if any("enum" in option for option in options):
        raise UnsupportedSchemaError("enum")
    return options


def _keyword(key: Key) -> str:
    """Return the terminal for a keyword argument's name and its equals sign."""
    if key.name is not None and not re.fullmatch(_KEYWORD, key.name):
        raise UnsupportedSchemaError("properties")
    return f'({key.terminal(RAW)} & {matching(_KEYWORD)}) "=" {matching(GAP)}'


def _outline(schema: Schema) -> Schema:
    """Return a schema with only the arguments' names and types, and which are required."""
    required = schema.get("required")
    parameters = Parameters.of(schema)
    named = parameters.named.items()
    return {
        "type": "object",
        "properties": {name: {"type": sorted(parameter.types)} for name, parameter in named},
        "required": list(map(str, required)) if isinstance(required, list) else [],
        "additionalProperties": {"type": sorted(parameters.others.types)},
    }
