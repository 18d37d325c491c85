"""Writes what a reply must look like as an llguidance grammar."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from backends.chat.parser import THINK_CLOSE, THINK_OPEN, ReplyShape, Thinking
from backends.chat.tool_format import ToolFormat
from backends.contract.errors import RequestError, one_line
from backends.contract.request import Constraint, Tools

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
            # One lexeme: as rules, more than 2,000 choices would pass the parser's limit.
            choices = (json.dumps(each, ensure_ascii=False) for each in constraint.value)
            lark = "start: CHOICE\nCHOICE: " + " | ".join(choices)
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


def _call_rules(tools: Tools, form: ToolFormat, gap: str) -> list[str]:
    # The lexer never backs up, so a bare call's header must take in the gap that free text would.
    headers = [
        f"HEADER{index}: {'' if form.marker else gap} {_literal(form.header(function['name']))}"
        for index, function in enumerate(tools.callable)
    ]
    call = " | ".join(f'HEADER{index} @tool{index} "}}"' for index in range(len(headers)))
    more = f"({_literal(form.between)} call)*" if form.between and tools.parallel else ""
    calls = f"{_literal(form.before)} call {more} {_literal(form.after)}"
    return [*headers, f"call: {call}", f"calls: {calls}"]


def _free_text_rules(form: ToolFormat, shape: ReplyShape) -> list[str]:
    """Any text, unless it starts in a way that the parser takes for something else."""
    barred = [] if form.marker else [form.header(name) for name in shape.tool_names]
    barred += [THINK_OPEN] if shape.thinking is Thinking.MAY_OPEN else []
    exception = f"& ~(/\\s*/ ({' | '.join(map(_literal, barred))}) {_ANYTHING})" if barred else ""
    text = f"TEXT: {_ANYTHING} {exception}"
    if not form.marker:
        return [text, "reply: TEXT | calls"]
    return [text, f"lead_in[lazy]: TEXT {_literal(form.marker)}", "reply: TEXT | lead_in calls"]


def _reply_rules(tools: Tools | None, shape: ReplyShape, constrained: bool) -> list[str]:
    gap = "" if shape.thinking is Thinking.NEVER else r"/\n{0,2}/"
    if not tools or not (form := shape.tool_format):
        return [f"reply: {gap} @answer"]
    rules = _call_rules(tools, form, gap)
    calls = f"{gap} {_literal(form.marker)} calls" if form.marker else "calls"
    if tools.choice != "auto":
        return [*rules, f"reply: {calls}"]
    if constrained:
        return [*rules, f"reply: {gap} @answer | {calls}"]
    return rules + _free_text_rules(form, shape)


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
    thought = {Thinking.NEVER: "", Thinking.MAY_OPEN: "thought?", Thinking.OPEN: "thought"}
    opening = _literal(THINK_OPEN) if shape.thinking is Thinking.MAY_OPEN else ""
    rules = [
        f"start: {thought[shape.thinking]} reply",
        f"thought[lazy]: {opening} {_ANYTHING} {_literal(THINK_CLOSE)}",
        *_reply_rules(tools, shape, constraint is not None),
    ]
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *grammars]})
