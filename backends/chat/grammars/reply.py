"""The grammar of a whole reply: reasoning, an answer, and tool calls."""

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
    """Writes the grammar for one request's constraint and tools."""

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
        self._subgrammars: list[dict[str, Any]] = []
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
        """Return the grammar of the reply, as llguidance's JSON."""
        if self._choice == "auto" and not self._constraint:
            calls = self._calls(is_forced=False)
            return self._grammar(_FreeReply(self._rules, self._shape, calls).write())
        return self._grammar(f"{self._reasoning()} {either(self._endings())}")

    def calls_alone(self) -> str:
        """Return the grammar of a trigger and the tool calls after it."""
        calls = self._calls(is_forced=False)
        alternatives = (
            f"{literal(trigger.text)} {calls.after(trigger.heads)}" for trigger in calls.triggers
        )
        return self._grammar(either(alternatives))

    def _grammar(self, start: str) -> str:
        return json.dumps({"grammars": [self._rules.grammar("reply", start), *self._subgrammars]})

    def _add_answer(self, constraint: Constraint, problem: Callable[[str], str]) -> None:
        if constraint.kind != "json":
            self._subgrammars.append(text_grammar(constraint))
            return
        grammar, keywords = schema_grammar(constraint.value, problem)
        self._subgrammars.append(grammar)
        self.relaxed += _paths(constraint.param, keywords)

    def _add_tools(
        self, tools: Tools, problem: Callable[[str], str], hole: int, is_careful: bool
    ) -> None:
        tool_format = self._shape.tool_format
        assert tool_format is not None
        holes = {name: number for number, name in enumerate(tools.input_grammars, 1)}
        for function in tools.callable:
            name = function["name"]
            if name in holes:
                self._arguments[name] = rule_with_hole(tool_format, hole, holes[name])
                self.tools[name] = Parameters({FREE_INPUT: TEXT}, are_all_named=True)
            else:
                written = tool_rule(
                    self._rules, function, tool_format, problem, is_careful=is_careful
                )
                self._arguments[name] = written.rule
                self.tools[name] = written.parameters
                self.relaxed += _paths(f"tools.{name}", written.relaxed)

    def _calls(self, *, is_forced: bool) -> _Calls:
        tool_format = self._shape.tool_format
        assert tool_format is not None
        is_exact = is_forced and not tool_format.bare
        return _Calls(self._rules, tool_format, self._arguments, self._is_parallel, is_exact)

    def _reasoning(self) -> str:
        rules = self._rules
        reasoning_format = self._shape.reasoning_format
        state = self._shape.reasoning
        if not reasoning_format or state is ReasoningState.NEVER:
            return ""
        whole = _reasoning_rule(rules, reasoning_format, rf"/\n?/ {literal(reasoning_format.open)}")
        later = f"{whole}*" if reasoning_format.framing == "always" else ""
        if state is ReasoningState.OPEN:
            return f"{_reasoning_rule(rules, reasoning_format)} {later}"
        return later or f"{whole}?"

    def _endings(self) -> list[str]:
        """Return the rules for what may follow the reasoning, where the answer is not free."""
        shape = self._shape
        rules = self._rules
        reasoning_format = shape.reasoning_format
        tool_format = shape.tool_format
        is_framed = reasoning_format is not None and reasoning_format.framing == "always"
        may_break_line = shape.reasoning is not ReasoningState.NEVER and not is_framed
        gap = matching(LINE_BREAKS) if may_break_line else ""
        alternatives = []
        if self._choice != "required":
            alternatives.append(f"{gap} {self._framed_answer()}")
        if not self._choice or not tool_format:
            return alternatives
        calls = self._calls(is_forced=self._choice == "required").after(tool_format.first_heads)
        if gap and self._choice == "required":
            # Some templates add line breaks of their own to those after reasoning.
            gap += f" {gap}"
        if tool_format.marker:
            # One lexeme, since reasoning may start with the same characters.
            marker = rules.terminal(f"{gap} {literal(tool_format.marker)}")
            alternatives.append(f"{marker} {calls}")
        if tool_format.bare and not shape.answer_so_far:
            alternatives.append(calls)
        elif tool_format.bare and reasoning_format and is_framed:
            alternatives.append(f"{literal(reasoning_format.answer_close)} {calls}")
        return alternatives

    def _framed_answer(self) -> str:
        reasoning_format = self._shape.reasoning_format
        if (
            not reasoning_format
            or reasoning_format.framing == "after_reasoning"
            or self._shape.answer_so_far
        ):
            return "@answer"
        opening = either(map(literal, reasoning_format.answer_opens))
        if reasoning_format.framing == "always":
            return f"{opening} @answer"
        return f"(@answer | {opening} @answer {literal(reasoning_format.answer_close)}?)"


class _Calls:
    """Writes the rules for one tool call or more, and what closes them.

    `arguments` has a rule for each tool. With `is_exact`, heads and tails have only their usual
    whitespace, which guides a model that is made to call in a format new to it.
    """

    def __init__(
        self,
        rules: Rules,
        tool_format: ToolFormat,
        arguments: Mapping[str, str],
        is_parallel: bool,
        is_exact: bool,
    ) -> None:
        self.tool_format = tool_format
        self._rules = rules
        self._gap = None if is_exact else GAP
        self._names = list(map(escaped, arguments))
        self._arguments = list(arguments.values())
        self._tail = ""
        if any(tool_format.tails):
            self._tail = rules.terminal(matching(layout_pattern(tool_format.tails, gap=self._gap)))
        self._more = ""
        if tool_format.joints and is_parallel:
            # A model that could write some whitespace only before another call would make one up.
            # So it gets line breaks only, unless a comma follows or `Endings` lets it stop.
            gap = GAP if tool_format.repeats_marker or "," in tool_format.joints[0] else LINE_BREAKS
            self._more = (
                self._call(tool_format.heads, layout_pattern(tool_format.joints, gap=gap)) + "*"
            )
        after = layout_pattern([tool_format.after + "\n"], gap=LINE_BREAKS)
        self._after = rules.terminal(matching(after))

    @property
    def triggers(self) -> list[Trigger]:
        return self.tool_format.triggers(one_of(self._names))

    @property
    def any_head(self) -> str:
        return matching(layout_pattern(self.tool_format.first_heads, one_of(self._names)))

    def after(self, heads: Sequence[str]) -> str:
        """Return the rule for all calls, of which the first starts with one of these layouts."""
        return self._rules.rule(f"{self._call(heads)} {self._more} {self._after}")

    def _call(self, heads: Sequence[str], joint: str = "") -> str:
        alternatives = []
        for name, arguments in zip(self._names, self._arguments, strict=True):
            head = matching(joint + layout_pattern(heads, name, self._gap))
            alternatives.append(f"{self._rules.terminal(head)} {arguments}")
        return self._rules.rule(f"{either(alternatives)} {self._tail}")


class _FreeReply:
    """Writes the grammar of a reply that may be anything.

    It is read as the parser reads it, so that whatever the parser takes for tool calls is held to
    their schemas.
    """

    def __init__(self, rules: Rules, shape: ReplyShape, calls: _Calls) -> None:
        self._rules = rules
        self._shape = shape
        self._calls = calls
        self._triggers = calls.triggers

    def write(self) -> str:
        reasoning_format = self._shape.reasoning_format
        start = ""
        if reasoning_format and self._shape.reasoning is ReasoningState.OPEN:
            start = _reasoning_rule(self._rules, reasoning_format)
        if reasoning_format and reasoning_format.framing == "always":
            return f"{start} {self._messages(reasoning_format)}"
        if self._shape.answer_so_far:
            return f"{start} {self._answer(barred=[])}"
        barred = []
        if reasoning_format:
            opening = f"{SPACE} {literal(reasoning_format.open)}"
            start += f" {_reasoning_rule(self._rules, reasoning_format, opening)}*"
            barred.append(opening)
        if not self._calls.tool_format.bare:
            return f"{start} {self._answer(barred)}"
        barred.append(f"{SPACE} {self._calls.any_head}")
        return f"{start} ({self._answer(barred)} | {self._bare_calls()})"

    def _bare_calls(self) -> str:
        return self._calls.after(self._calls.tool_format.first_heads)

    def _answer(self, barred: list[str]) -> str:
        """Return the rule for a text that starts with none of `barred`, and any calls."""
        for index, trigger in enumerate(self._triggers):
            mention = self._text([matching(trigger.opening)])
            self._rules.define(f"triggered{index}", self._calls.after(trigger.heads), mention)
        return self._text(barred)

    def _text(self, barred: list[str]) -> str:
        text = self._rules.terminal(without(ANYTHING, map(starting_with, barred)))
        alternatives = [text]
        for index, trigger in enumerate(self._triggers):
            lead_in = f"({ANYTHING} {literal(trigger.text)}) & {text}"
            alternatives.append(f"{self._rules.lazy_terminal(lead_in)} triggered{index}")
        return either(alternatives)

    def _messages(self, reasoning_format: ReasoningFormat) -> str:
        """Return the rule for a format in which each part of a reply has its own tags."""
        rules = self._rules
        opening = either(map(literal, reasoning_format.answer_opens))
        closed = f"{ANYTHING} {literal(reasoning_format.answer_close)}"
        unclosed = without(ANYTHING, [holding(literal(reasoning_format.answer_close))])
        earlier = [
            _reasoning_rule(rules, reasoning_format, literal(reasoning_format.open)),
            rules.lazy_terminal(f"{opening} {closed}"),
        ]
        last = either([rules.terminal(f"{opening} {unclosed}"), self._bare_calls()])
        messages = f"{either(earlier)}* {last}"
        if not self._shape.answer_so_far:
            return messages
        return either([rules.terminal(unclosed), f"{rules.lazy_terminal(closed)} {messages}"])


def _reasoning_rule(rules: Rules, reasoning_format: ReasoningFormat, opening: str = "") -> str:
    return rules.lazy_terminal(f"{opening} {ANYTHING} {literal(reasoning_format.close)}")


def _paths(field: str, keywords: set[str]) -> list[str]:
    """Return the names under which keywords that are not enforced are reported."""
    return sorted({f"{field}.{keyword.split()[-1]}" for keyword in keywords})
