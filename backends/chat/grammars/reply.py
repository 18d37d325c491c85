"""The grammar of a whole reply: thoughts, an answer, and calls."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from backends.chat.formats.patterns import GAP, LINE_BREAKS, escaped, one_of
from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat, Trigger, layout_pattern
from backends.chat.grammars.answers import schema_grammar, text_grammar
from backends.chat.grammars.free_input import rule_with_hole
from backends.chat.grammars.lark import (
    ANYTHING,
    SPACE,
    Rules,
    either,
    holding,
    literal,
    matching,
    starting_with,
    without,
)
from backends.chat.grammars.tools import tool_rule
from backends.chat.parsing.parameters import TEXT, Parameters
from backends.chat.parsing.shape import ReasoningState, ReplyShape
from backends.contract.request import FREE_INPUT, Constraint, Tools


class ReplyGrammar:
    def __init__(
        self,
        constraint: Constraint | None,
        tools: Tools | None,
        shape: ReplyShape,
        problem: Callable[[str], str],
        hole: int,
        *,
        is_careful: bool,
    ) -> None:
        """For `problem` and `is_careful`, see `tool_rule`. For `hole`, see `free_input`."""
        self._constraint = constraint
        self._choice = tools.choice if tools else None
        self._is_parallel = bool(tools and tools.parallel)
        self._shape = shape
        self._rules = Rules()
        self._parts: list[dict[str, Any]] = []
        # The rule of each tool's arguments.
        self._arguments: dict[str, str] = {}
        self.tools: dict[str, Parameters] = {}
        # The keywords of schemas that it does not enforce.
        self.relaxed: list[str] = []
        if constraint:
            self._add_answer(constraint, problem)
        if tools:
            self._add_tools(tools, problem, hole, is_careful)

    def whole(self) -> str:
        if self._choice == "auto" and not self._constraint:
            calls = self._calls(is_forced=False)
            return self._grammar(_FreeReply(self._rules, self._shape, calls).write())
        return self._grammar(f"{self._thoughts()} {either(self._endings())}")

    def calls_alone(self) -> str:
        """The grammar of a trigger and the calls after it."""
        calls = self._calls(is_forced=False)
        ways = (f"{literal(each.text)} {calls.after(each.heads)}" for each in calls.triggers)
        return self._grammar(either(ways))

    def _grammar(self, start: str) -> str:
        return json.dumps({"grammars": [self._rules.grammar("reply", start), *self._parts]})

    def _add_answer(self, constraint: Constraint, problem: Callable[[str], str]) -> None:
        if constraint.kind != "json":
            self._parts.append(text_grammar(constraint))
            return
        grammar, keywords = schema_grammar(constraint.value, problem)
        self._parts.append(grammar)
        self.relaxed += _paths(constraint.param, keywords)

    def _add_tools(
        self, tools: Tools, problem: Callable[[str], str], hole: int, is_careful: bool
    ) -> None:
        form = self._shape.tool_format
        assert form is not None
        holes = {name: number for number, name in enumerate(tools.input_grammars, 1)}
        for function in tools.callable:
            name = function["name"]
            if name in holes:
                self._arguments[name] = rule_with_hole(form, hole, holes[name])
                self.tools[name] = Parameters({FREE_INPUT: TEXT}, are_all_named=True)
            else:
                found = tool_rule(self._rules, function, form, problem, is_careful=is_careful)
                self._arguments[name] = found.rule
                self.tools[name] = found.parameters
                self.relaxed += _paths(f"tools.{name}", found.relaxed)

    def _calls(self, *, is_forced: bool) -> _Calls:
        form = self._shape.tool_format
        assert form is not None
        is_exact = is_forced and not form.bare
        return _Calls(self._rules, form, self._arguments, self._is_parallel, is_exact)

    def _thoughts(self) -> str:
        rules = self._rules
        thought, thinking = self._shape.reasoning_format, self._shape.reasoning
        if not thought or thinking is ReasoningState.NEVER:
            return ""
        whole = _thought(rules, thought, rf"/\n?/ {literal(thought.open)}")
        later = f"{whole}*" if thought.framing == "always" else ""
        if thinking is ReasoningState.OPEN:
            return f"{_thought(rules, thought)} {later}"
        return later or f"{whole}?"

    def _endings(self) -> list[str]:
        """What may follow the thoughts, where the answer is not free."""
        shape, rules = self._shape, self._rules
        thought, form = shape.reasoning_format, shape.tool_format
        is_framed = thought is not None and thought.framing == "always"
        gap = "" if shape.reasoning is ReasoningState.NEVER or is_framed else matching(LINE_BREAKS)
        ways = []
        if self._choice != "required":
            ways.append(f"{gap} {self._framed_answer()}")
        if not self._choice or not form:
            return ways
        calls = self._calls(is_forced=self._choice == "required").after(form.first_heads)
        if gap and self._choice == "required":
            # Some templates add line breaks of their own to those after a thought.
            gap += f" {gap}"
        if form.marker:
            # One lexeme, since a thought may start with the same characters.
            ways.append(f"{rules.terminal(f'{gap} {literal(form.marker)}')} {calls}")
        if form.bare and not shape.answer_so_far:
            ways.append(calls)
        elif form.bare and thought and is_framed:
            ways.append(f"{literal(thought.answer_close)} {calls}")
        return ways

    def _framed_answer(self) -> str:
        thought = self._shape.reasoning_format
        if not thought or thought.framing == "after_thought" or self._shape.answer_so_far:
            return "@answer"
        opening = either(map(literal, thought.answer_opens))
        if thought.framing == "always":
            return f"{opening} @answer"
        return f"(@answer | {opening} @answer {literal(thought.answer_close)}?)"


class _Calls:
    """Writes the rules for one call or more, and what closes them."""

    def __init__(
        self,
        rules: Rules,
        form: ToolFormat,
        arguments: Mapping[str, str],
        is_parallel: bool,
        is_exact: bool,
    ) -> None:
        """`arguments` has a rule for each tool. With `is_exact`, heads and tails have only their
        usual whitespace, which guides a model that is made to call in a format new to it."""
        self.form = form
        self._rules = rules
        self._gap = None if is_exact else GAP
        self._names = list(map(escaped, arguments))
        self._arguments = list(arguments.values())
        self._tail = ""
        if any(form.tails):
            self._tail = rules.terminal(matching(layout_pattern(form.tails, gap=self._gap)))
        self._more = ""
        if form.joints and is_parallel:
            # A model that could write some whitespace only before another call would make one up.
            # So it gets line breaks only, unless a comma follows or `Endings` lets it stop.
            gap = GAP if form.repeats_marker or "," in form.joints[0] else LINE_BREAKS
            self._more = self._call(form.heads, layout_pattern(form.joints, gap=gap)) + "*"
        after = layout_pattern([form.after + "\n"], gap=LINE_BREAKS)
        self._after = rules.terminal(matching(after))

    @property
    def triggers(self) -> list[Trigger]:
        return self.form.triggers(one_of(self._names))

    @property
    def any_head(self) -> str:
        return matching(layout_pattern(self.form.first_heads, one_of(self._names)))

    def after(self, heads: Sequence[str]) -> str:
        """The rule for all calls, of which the first starts with one of these layouts."""
        return self._rules.rule(f"{self._call(heads)} {self._more} {self._after}")

    def _call(self, heads: Sequence[str], joint: str = "") -> str:
        ways = []
        for name, arguments in zip(self._names, self._arguments, strict=True):
            head = matching(joint + layout_pattern(heads, name, self._gap))
            ways.append(f"{self._rules.terminal(head)} {arguments}")
        return self._rules.rule(f"{either(ways)} {self._tail}")


class _FreeReply:
    """Writes the grammar of a reply that may be anything. It is read as the parser reads it, so
    that all which the parser takes for calls is held to their schemas."""

    def __init__(self, rules: Rules, shape: ReplyShape, calls: _Calls) -> None:
        self._rules = rules
        self._shape = shape
        self._calls = calls
        self._triggers = calls.triggers

    def write(self) -> str:
        thought = self._shape.reasoning_format
        start = ""
        if thought and self._shape.reasoning is ReasoningState.OPEN:
            start = _thought(self._rules, thought)
        if thought and thought.framing == "always":
            return f"{start} {self._messages(thought)}"
        if self._shape.answer_so_far:
            return f"{start} {self._answer(barred=[])}"
        barred = []
        if thought:
            opening = f"{SPACE} {literal(thought.open)}"
            start += f" {_thought(self._rules, thought, opening)}*"
            barred.append(opening)
        if not self._calls.form.bare:
            return f"{start} {self._answer(barred)}"
        barred.append(f"{SPACE} {self._calls.any_head}")
        return f"{start} ({self._answer(barred)} | {self._bare_calls()})"

    def _bare_calls(self) -> str:
        return self._calls.after(self._calls.form.first_heads)

    def _answer(self, barred: list[str]) -> str:
        """Any text that starts with none of `barred`, and any calls after it."""
        for index, trigger in enumerate(self._triggers):
            mention = self._text([matching(trigger.opening)])
            self._rules.define(f"triggered{index}", self._calls.after(trigger.heads), mention)
        return self._text(barred)

    def _text(self, barred: list[str]) -> str:
        text = self._rules.terminal(without(ANYTHING, map(starting_with, barred)))
        ways = [text]
        for index, trigger in enumerate(self._triggers):
            lead_in = f"({ANYTHING} {literal(trigger.text)}) & {text}"
            ways.append(f"{self._rules.lazy_terminal(lead_in)} triggered{index}")
        return either(ways)

    def _messages(self, thought: ReasoningFormat) -> str:
        """For a format in which each thought, answer and call is a message with tags of its own."""
        rules = self._rules
        opening = either(map(literal, thought.answer_opens))
        closed = f"{ANYTHING} {literal(thought.answer_close)}"
        unclosed = without(ANYTHING, [holding(literal(thought.answer_close))])
        earlier = [
            _thought(rules, thought, literal(thought.open)),
            rules.lazy_terminal(f"{opening} {closed}"),
        ]
        last = either([rules.terminal(f"{opening} {unclosed}"), self._bare_calls()])
        messages = f"{either(earlier)}* {last}"
        if not self._shape.answer_so_far:
            return messages
        return either([rules.terminal(unclosed), f"{rules.lazy_terminal(closed)} {messages}"])


def _thought(rules: Rules, thought: ReasoningFormat, opening: str = "") -> str:
    return rules.lazy_terminal(f"{opening} {ANYTHING} {literal(thought.close)}")


def _paths(field: str, keywords: set[str]) -> list[str]:
    return sorted({f"{field}.{keyword.split()[-1]}" for keyword in keywords})
