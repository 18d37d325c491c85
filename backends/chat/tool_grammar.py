"""The grammar of one tool's arguments. A strict tool's schema is enforced or refused; of another's,
all that can be."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from backends.chat.argument_grammar import ArgumentGrammar
from backends.chat.lark import JSON_LAYOUT, json_grammar
from backends.chat.relaxing import HARMLESS, Relaxer, closed_parameters
from backends.chat.schemas import MALFORMED, ParameterKinds, Schema
from backends.chat.tool_format import ToolFormat
from backends.contract.errors import RequestError, one_line

_FREE_LAYOUT = {"whitespace_pattern": r"[ \n]{1,24}"}


def arguments_grammar(
    name: str,
    function: Mapping[str, Any],
    form: ToolFormat,
    kinds: ParameterKinds,
    problem: Callable[[str], str],
) -> tuple[dict[str, Any], set[str]]:
    """The grammar, and the keywords that it does not enforce."""
    relaxer = Relaxer(closed_parameters(function.get("parameters")), problem)
    relaxer.restate()
    if not function.get("strict"):
        relaxer.relax()

    def written(schema: Schema) -> tuple[dict[str, Any], set[str], str]:
        if (cause := relaxer.problem(schema)) or not form.arguments:
            layout = _FREE_LAYOUT if form.bare else JSON_LAYOUT
            return json_grammar(name, schema, layout), set(), cause
        try:
            rules = ArgumentGrammar(form.arguments, schema, kinds)
        except MALFORMED as error:
            return {}, set(), f"this model's format cannot express its {one_line(error)[:200]}"
        grammar = {"name": name, "lark_grammar": rules.lark}
        return grammar, rules.relaxed, problem(json.dumps({"grammars": [grammar]}))

    grammar, relaxed, cause = written(relaxer.schema)
    relaxed |= relaxer.relaxed
    if function.get("strict"):
        if lost := relaxed - HARMLESS:
            cause = f"this model's format cannot express {min(lost)}"
    elif cause:
        grammar, _, cause = written(_outline(relaxer.schema, kinds))
        relaxed = {"parameters"}
    if cause:
        tool = f"{'strict ' if function.get('strict') else ''}tool {function['name']}"
        raise RequestError(
            f"the parameters of the {tool} cannot be enforced: {cause}", param="tools"
        )
    return grammar, relaxed


def _outline(schema: Schema, kinds: ParameterKinds) -> Schema:
    """The arguments' names and types, and which are required."""
    required = schema.get("required")
    return {
        "type": "object",
        "properties": {name: {"type": sorted(each)} for name, each in kinds.named.items()},
        "required": list(map(str, required)) if isinstance(required, list) else [],
        "additionalProperties": {"type": sorted(kinds.others)},
    }
