"""Writes what a reply must look like as an llguidance grammar."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from llguidance import gbnf_to_lark, regex_to_lark

from backends.chat.free_input import grammar_with_hole
from backends.chat.lark import ANYTHING, either, json_grammar, literal
from backends.chat.relaxing import Relaxer
from backends.chat.shape import ReplyShape, Thinking
from backends.chat.tool_format import GAP_PATTERN, ID, ID_PATTERN, NAME, ToolFormat, pieces_of
from backends.chat.tool_grammar import arguments_grammar
from backends.contract.errors import RequestError, one_line
from backends.contract.request import Constraint, Tools


def answer_grammar(constraint: Constraint) -> dict[str, Any]:
    match constraint.kind:
        case "json":
            return json_grammar("answer", constraint.value)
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


def _spelled(layouts: Iterable[str], form: ToolFormat, name: str = "") -> str:
    def spell(piece: str) -> str:
        if form.bare and piece.isspace():
            return f"/{GAP_PATTERN}/"
        return {NAME: name, ID: f"/{ID_PATTERN}/"}.get(piece) or literal(piece)

    return either(" ".join(map(spell, pieces_of(layout))) for layout in layouts)


def _call_rules(tools: Tools, form: ToolFormat) -> list[str]:
    heads = [
        f"HEAD{index}: {_spelled(form.heads, form, literal(function['name']))}"
        for index, function in enumerate(tools.callable)
    ]
    call = either(f"HEAD{index} @tool{index}" for index in range(len(heads)))
    # Relatives differ in a line break between tags, and in one at the end. A model that could
    # write the latter only before another call would make one up.
    tags = re.split(r"(?<=>)\n(?=<)", form.between or "")
    joints = {
        "TAIL": _spelled(form.tails, form) if any(form.tails) else "",
        "BETWEEN": r" /\n?/ ".join(map(literal, tags)),
        "AFTER": literal(form.after) + r" /\n?/" * form.after.endswith(">"),
    }
    tail, between, after = (name if rule else "" for name, rule in joints.items())
    more = f"({between} call)*" if form.between is not None and tools.parallel else ""
    return [
        *heads,
        *(f"{name}: {rule}" for name, rule in joints.items() if rule),
        f"call: {call} {tail}",
        f"calls: {literal(form.before)} call {more} {after}",
    ]


def _free_text_rules(form: ToolFormat, shape: ReplyShape) -> list[str]:
    """Any text, unless it starts in a way that the parser takes for something else."""
    thought, at_start = shape.thought_format, not shape.answer_so_far
    if thought and thought.framing == "always":
        opening = either(map(literal, thought.answer_opens))
        first = opening if at_start else ""
        close = literal(thought.answer_close)
        return [
            f"FIRST: {first} {ANYTHING}",
            f"first_said[lazy]: FIRST {close}",
            f"LAST: {opening} ({ANYTHING} & ~({ANYTHING} {close} {ANYTHING}))",
            f"reply: FIRST | first_said (LAST | calls) {'| calls' if at_start else ''}",
        ]
    is_bare = form.bare and at_start
    names = either(map(literal, shape.tools))
    barred = [_spelled(form.heads, form, names)] if is_bare else []
    barred += [literal(thought.open)] if thought and at_start else []
    exception = f"& ~(/\\s*/ {either(barred)} {ANYTHING})" if barred else ""
    return [
        f"TEXT: {ANYTHING} {exception}",
        f"lead_in[lazy]: TEXT {literal(form.marker)}",
        f"reply: TEXT | lead_in calls {'| calls' if is_bare else ''}",
    ]


def _framed_answer(shape: ReplyShape) -> str:
    thought = shape.thought_format
    if not thought or thought.framing == "after_thought" or shape.answer_so_far:
        return "@answer"
    opening = either(map(literal, thought.answer_opens))
    if thought.framing == "always":
        return f"{opening} @answer"
    return f"(@answer | {opening} @answer {literal(thought.answer_close)}?)"


def _reply_rules(tools: Tools | None, shape: ReplyShape, constrained: bool) -> list[str]:
    thought = shape.thought_format
    is_tight = shape.thinking is Thinking.NEVER or (thought and thought.framing == "always")
    gap = "" if is_tight else r"/\n{0,2}/"
    answer = f"{gap} {_framed_answer(shape)}"
    if not tools or not (form := shape.tool_format):
        return [f"reply: {answer}"]
    rules = _call_rules(tools, form)
    # One lexeme, since a thought may start with the same characters.
    rules += [f"MARKER: {gap} {literal(form.marker)}"] if form.marker else []
    ways = ["MARKER calls"] if form.marker else []
    if form.bare:
        is_framed = thought and thought.framing == "always"
        if not shape.answer_so_far:
            ways.append("calls")
        elif thought and is_framed:
            ways.append(f"{literal(thought.answer_close)} calls")
    if tools.choice != "auto":
        return [*rules, f"reply: {either(ways)}"]
    if constrained:
        return [*rules, f"reply: {either([answer, *ways])}"]
    return rules + _free_text_rules(form, shape)


def reply_grammar(
    constraint: Constraint | None,
    tools: Tools | None,
    shape: ReplyShape,
    problem: Callable[[str], str],
    hole: int,
) -> tuple[str, list[str]]:
    """The grammar, and the keywords of schemas that it does not enforce. `problem` says why a
    grammar cannot be enforced, or nothing. For `hole`, see `free_input`."""
    grammars, relaxed = [], list[str]()
    if constraint:
        if constraint.kind == "json":
            (relaxer := Relaxer(constraint.value, problem)).restate()
            relaxed += _paths(constraint.param, relaxer.relaxed)
        grammars.append(answer_grammar(constraint))
    holes = {name: at for at, name in enumerate(tools.input_grammars if tools else (), 1)}
    for index, function in enumerate(tools.callable if tools else ()):
        assert shape.tool_format is not None
        form, kinds = shape.tool_format, shape.tools[function["name"]]
        if number := holes.get(function["name"]):
            lark = grammar_with_hole(form, hole, number)
            grammars.append({"name": f"tool{index}", "lark_grammar": lark})
            continue
        grammar, keywords = arguments_grammar(f"tool{index}", function, form, kinds, problem)
        grammars.append(grammar)
        relaxed += _paths(f"tools.{function['name']}", keywords)
    rules = _reply_rules(tools, shape, constraint is not None)
    start = "start: reply"
    if (thought := shape.thought_format) and shape.thinking is not Thinking.NEVER:
        opening = "" if shape.thinking is Thinking.OPEN else rf"/\n?/ {literal(thought.open)}"
        start = f"start: thought{'?' if opening else ''} reply"
        rules.append(f"thought[lazy]: {opening} {ANYTHING} {literal(thought.close)}")
    whole = {"lark_grammar": "\n".join([start, *rules])}
    return json.dumps({"grammars": [whole, *grammars]}), relaxed


def _paths(field: str, keywords: set[str]) -> list[str]:
    return sorted({f"{field}.{keyword.split()[-1]}" for keyword in keywords})
