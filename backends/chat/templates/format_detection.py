"""Finds the formats in which a template writes tool calls and reasoning."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from backends.chat.formats.families import REASONING_FORMATS, TOOL_FORMATS
from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.messages.normalising import REASONING_KEYS, with_reasoning
from backends.chat.parsing.parameters import TEXT, Parameters
from backends.chat.parsing.parser import ReplyParser
from backends.chat.parsing.shape import ReplyShape
from backends.chat.schemas import MALFORMED
from backends.chat.templates.samples import (
    ANSWER,
    ARGUMENT,
    ARGUMENTS,
    QUESTION,
    QUESTION_TEXT,
    REASONING_TEXT,
    RESULT,
    TOOL_NAME,
    TOOLS,
    tool_call_message,
)
from backends.contract.output import Delta

# Takes messages and a template's variables. Returns the prompt, or "" if the template refuses.
Render: TypeAlias = Callable[..., str]


def find_tool_format(
    render: Render, added_tokens: Collection[str], *, as_text: bool = False
) -> ToolFormat | None:
    """Return the first format that parses a sample tool call back, as the template writes it.

    Return None if the template knows no tools, or writes calls in a way that we do not parse.
    """
    prompt = render([QUESTION], tools=TOOLS)
    messages = [QUESTION, tool_call_message(as_text=as_text)]
    whole = render(messages, tools=TOOLS, add_generation_prompt=False)
    if ARGUMENT not in whole:
        return _tool_format_by_marker(prompt, added_tokens)
    after_question = whole.rpartition(QUESTION_TEXT)[2]
    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 - no paths
    after_prompt = whole.removeprefix(shared)
    for tool_format in TOOL_FORMATS:
        # A call with no marker counts only at the very start of a reply.
        reply = after_prompt if tool_format.bare else after_question
        if _parses_back(tool_format, reply):
            return tool_format
    return None


def _tool_format_by_marker(prompt: str, added_tokens: Collection[str]) -> ToolFormat | None:
    """Find the format of a template that writes no past calls, in its prompt or its tokens."""
    if TOOL_NAME not in prompt:
        return None
    for evidence in (prompt, added_tokens):
        for tool_format in TOOL_FORMATS:
            if not tool_format.bare and tool_format.marker in evidence:
                return tool_format
    return None


def _parses_back(tool_format: ToolFormat, reply: str) -> bool:
    shape = ReplyShape(tool_format=tool_format, tools={TOOL_NAME: Parameters(others=TEXT)})
    parser = ReplyParser(shape)
    delta = Delta()
    parser.push(reply, delta, last=True)
    try:
        tool_calls = [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]
    except ValueError:
        return False
    return parser.closed_calls and tool_calls == [(TOOL_NAME, ARGUMENTS)]


def find_reasoning_format(render: Render, switches: Collection[str]) -> ReasoningFormat | None:
    """Return the format that a template writes, asks for, or takes out of earlier answers."""
    on = dict.fromkeys(switches, True)
    off = dict.fromkeys(switches, False)
    answer = with_reasoning(ANSWER, REASONING_TEXT)
    tool_call = with_reasoning(tool_call_message(), REASONING_TEXT)
    written = (
        render([QUESTION], **on)
        + render([QUESTION], **off)
        + render([QUESTION, answer], add_generation_prompt=False, **on)
        + render([QUESTION, tool_call, RESULT], tools=TOOLS, **on)
    )
    for candidate in REASONING_FORMATS:
        if candidate.answer_opens and candidate.answer_opens[0] not in written:
            continue
        if candidate.open in written or candidate.close in written:
            return candidate
    for candidate in REASONING_FORMATS:
        if not candidate.answer_opens and _is_taken_out(render, candidate):
            return candidate
    return None


def _is_taken_out(render: Render, reasoning_format: ReasoningFormat) -> bool:
    """Tell whether a template drops such reasoning from an earlier answer."""
    earlier = ANSWER | {"content": reasoning_format.write("A thought.") + "An answer."}
    prompt = render([QUESTION, earlier, QUESTION, ANSWER, QUESTION])
    return "An answer." in prompt and "A thought." not in prompt


def declared_reasoning_format(response_template: Any) -> ReasoningFormat | None:
    """Return the format that a tokenizer's `response_template` declares, if any.

    That describes tool calls too, but by patterns that only read them, from which neither a
    grammar nor an earlier turn can be written.
    """
    with contextlib.suppress(*MALFORMED):
        fields = response_template["fields"]
        [field] = [fields[key] for key in REASONING_KEYS if key in fields]
        tags = (field["open"], field["close"])
        if all(tag and isinstance(tag, str) for tag in tags):
            return ReasoningFormat("declared", *tags)
    return None
