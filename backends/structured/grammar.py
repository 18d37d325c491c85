"""Writes what a reply must look like as an llguidance grammar."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from backends.errors import RequestError, one_line
from backends.request import Constraint, Tools
from backends.structured.parser import THINK_CLOSE, THINK_OPEN, ReplyShape, Thinking
from backends.structured.tool_formats import ToolFormat

# One fixed layout: with free whitespace a model can stall in it for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANYTHING = "/(?s:.*)/"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _json_grammar(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": name, "json_schema": {**schema, "x-guidance": _JSON_LAYOUT}}


def _answer_grammar(constraint: Constraint) -> dict[str, Any]:
    match constraint.kind:
        case "json":
            return _json_grammar("answer", constraint.value)
        case "regex":
            lark = f"start: /{regex_to_lark(constraint.value, 'dw')}/"
        case "choice":
            lark = "start: " + " | ".join(
                json.dumps(c, ensure_ascii=False) for c in constraint.value
            )
        case "grammar":
            try:
                lark = gbnf_to_lark.any_to_lark(constraint.value)
            except Exception as error:
                message = f"the grammar cannot be read: {one_line(error)[:300]}"
                raise RequestError(message, param=constraint.param) from error
    return {"name": "answer", "lark_grammar": lark}


def _arguments_grammar(
    name: str, function: Mapping[str, Any], problem: Callable[[str], str]
) -> dict[str, Any]:
    """A strict tool's schema is enforced or refused; another's is enforced where it can be."""
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    grammar = _json_grammar(name, schema)
    if cause := problem(json.dumps({"grammars": [grammar]})):
        if function.get("strict"):
            message = (
                f"the parameters of the strict tool {function['name']} cannot be enforced: {cause}"
            )
            raise RequestError(message, param="tools")
        return _json_grammar(name, {"type": "object"})
    return grammar


def _call_rules(tools: Tools, form: ToolFormat) -> list[str]:
    calls = (
        f'{_literal(form.header(function["name"]))} @tool{index} "}}"'
        for index, function in enumerate(tools.callable)
    )
    more = f"({_literal(form.between)} call)*" if form.between and tools.parallel else ""
    return [
        f"call: {' | '.join(calls)}",
        f"calls: {_literal(form.before)} call {more} {_literal(form.after)}",
    ]


def _reply_rules(tools: Tools | None, shape: ReplyShape, constrained: bool) -> list[str]:
    if not tools or not (form := shape.tool_format):
        return ["reply: @answer"]
    rules, calls = _call_rules(tools, form), f"{_literal(form.marker)} calls"
    if tools.choice != "auto":
        return [*rules, f"reply: {calls}"]
    if constrained:
        return [*rules, f"reply: @answer | {calls}"]
    if not form.marker:
        headers = " | ".join(_literal(form.header(name)) for name in shape.tool_names)
        return [*rules, "reply: TEXT | calls", f"TEXT: {_ANYTHING} & ~(({headers}) {_ANYTHING})"]
    lead_in = f"lead_in[lazy]: TEXT {_literal(form.marker)}"
    return [*rules, "reply: TEXT | lead_in calls", lead_in, f"TEXT: {_ANYTHING}"]


def reply_grammar(
    constraint: Constraint | None,
    tools: Tools | None,
    shape: ReplyShape,
    problem: Callable[[str], str],
) -> str:
    """`problem` says why a grammar cannot be enforced, or nothing."""
    grammars = [_answer_grammar(constraint)] if constraint else []
    for index, function in enumerate(tools.callable if tools else ()):
        grammars.append(_arguments_grammar(f"tool{index}", function, problem))
    rules = _reply_rules(tools, shape, constraint is not None)
    # Free text takes in a think block as it is; anything stricter begins after one.
    is_free = not constraint and tools and tools.choice == "auto"
    if is_free and shape.tool_format and shape.tool_format.marker:
        thinking = Thinking.NEVER
    else:
        thinking = shape.thinking
    opening = {
        Thinking.NEVER: "",
        Thinking.MAY_OPEN: f"({_literal(THINK_OPEN)} thought /\\n{{0,2}}/)?",
        Thinking.OPEN: "thought /\\n{0,2}/",
    }[thinking]
    rules += [f"start: {opening} reply", f"thought[lazy]: {_ANYTHING} {_literal(THINK_CLOSE)}"]
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *grammars]})
