"""Says in another way what a template would leave out of a conversation with tools."""

from __future__ import annotations

import json
import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.messages.normalising import (
    REASONING_KEY,
    TemplateMessage,
    TemplateToolCall,
    in_parts,
    join_content,
    with_reasoning,
)
from backends.chat.templates.instructions import INSTRUCTION_ROLES, place_instructions
from backends.chat.templates.traits import Traits
from backends.contract.messages import Content

_BEFORE_RESULT = "<tool_response>"
_AFTER_RESULT = "</tool_response>"
RESULT_TAGS = (_BEFORE_RESULT, _AFTER_RESULT)
_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, reply with:\n{call}"
_ABOUT_RESULTS = f"\nIts result will follow in {_BEFORE_RESULT} tags."
_SAMPLE = {"id": "0", "function": {"name": "function_name", "arguments": {"argument": "value"}}}
# More characters than the tags of empty reasoning have.
_EMPTY_REASONING_LENGTH = 64


def _new_mark() -> str:
    """Return secret digits, which pass through a template and tell `finish` where to work."""
    return f"{secrets.randbits(128):039d}"


# Stands before reasoning that we have written.
_REASONING_MARK = _new_mark()
# Stands on both sides of the number of a text that goes before a tool call.
_TEXT_MARK = _new_mark()
# Breaks a tag, so that the template does not find it.
_BREAK = _new_mark()


class RewrittenConversation:
    """A conversation in a shape that one template shows whole.

    Render `messages` and `tools`, and hand the result to `finish`.
    """

    def __init__(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[Mapping[str, Any]],
        traits: Traits,
        default_system: Callable[[], str],
    ) -> None:
        self._traits = traits
        self._tool_format = traits.tool_format_in_use
        has_format = traits.tool_format is not None
        # Whether we write these as text, because the template cannot.
        self._writes_calls = not (has_format and traits.shows_calls)
        self._writes_results = not (has_format and traits.shows_results)
        self._texts_before_calls: list[str] = []

        self.tools = list(tools) if has_format and traits.shows_tools else []
        if traits.needs_tool_details:
            self.tools = [_with_details(tool) for tool in self.tools]

        messages = [self._with_name_shown(message) for message in messages]
        if tools and not self.tools:
            messages = self._with_tools_listed(messages, tools, default_system)
        messages = place_instructions(messages, traits)
        messages = list(self._with_calls_shown(messages))
        if not self._writes_calls and not traits.shows_several_calls:
            messages = list(_one_call_each(messages))
        if self._writes_results:
            messages = _merged(messages, {"tool"}, _as_user_message)
        if traits.needs_alternation:
            messages = _merged(messages, {"user", "assistant"}, lambda message: message)
        messages = [_with_all_reasoning_keys(message) for message in messages]
        self.messages = in_parts(messages) if traits.needs_parts else messages

    def finish(self, rendered: str) -> str:
        """Return the prompt: the template's output, with our marks resolved."""
        *before_reasoning, last = rendered.replace(_BREAK, "").split(_REASONING_MARK)
        segments = [self._without_empty_reasoning(segment) for segment in before_reasoning]
        return self._with_texts_placed("".join([*segments, last]))

    def _without_empty_reasoning(self, text: str) -> str:
        """Drop empty reasoning from a text's end. Some templates put it before every answer."""
        reasoning_format = self._traits.reasoning_format
        assert reasoning_format is not None
        empty = rf"{re.escape(reasoning_format.open)}\s*{re.escape(reasoning_format.close)}\s*\Z"
        start = text[:-_EMPTY_REASONING_LENGTH]
        ending = text[-_EMPTY_REASONING_LENGTH:]
        return start + re.sub(empty, "", ending)

    def _with_texts_placed(self, rendered: str) -> str:
        """Put each text that `_marked` has kept before the marker of its tool call."""
        first, *segments = rendered.split(_TEXT_MARK)
        finished = [first]
        # A template may write a call's name again with its result, so each is placed only once.
        unplaced = dict(enumerate(self._texts_before_calls))
        for number, rest in zip(segments[::2], segments[1::2], strict=True):
            before, marker, head = finished.pop().rpartition(self._tool_format.marker)
            finished += [before, unplaced.pop(int(number), ""), marker, head, rest]
        return "".join(finished)

    def _with_name_shown(self, message: TemplateMessage) -> TemplateMessage:
        if message["role"] != "user" or self._traits.shows_names or not message.get("name"):
            return message
        content = join_content(message["name"] + ":", message["content"], gap=" ")
        return {**message, "content": content}

    def _with_tools_listed(
        self,
        messages: list[TemplateMessage],
        tools: Sequence[Mapping[str, Any]],
        default_system: Callable[[], str],
    ) -> list[TemplateMessage]:
        """Add the tools, and how to call them, to the system message."""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listed, call=self._tool_format.write([_SAMPLE]))
        if self._writes_results:
            text += _ABOUT_RESULTS
        if messages[0]["role"] not in INSTRUCTION_ROLES:
            messages = [{"role": "system", "content": default_system()}, *messages]
        system, *rest = messages
        return [system | {"content": join_content(system["content"], text)}, *rest]

    def _with_calls_shown(self, messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
        current_turn = _start_of_current_turn(messages)
        for index, message in enumerate(messages):
            if "tool_calls" in message:
                yield from self._show_calls(message.copy(), is_current=index >= current_turn)
            else:
                yield message

    def _show_calls(
        self, message: TemplateMessage, *, is_current: bool
    ) -> Iterator[TemplateMessage]:
        """Yield the messages that stand for one with tool calls, which this changes."""
        traits = self._traits
        shows_reasoning = traits.shows_reasoning_beside_calls and not self._writes_calls
        if not shows_reasoning:
            reasoning = message.pop(REASONING_KEY, "")
            if reasoning and is_current:
                written = _written_reasoning(reasoning, traits.reasoning_format)
                message["content"] = join_content(written, message["content"], gap="")
        if self._writes_calls:
            calls = self._tool_format.write(message.pop("tool_calls"))
            gap = "" if str(message["content"]).endswith("\n") else "\n"
            yield message | {"content": join_content(message["content"], calls, gap=gap)}
            return

        message["tool_calls"] = [self._with_arguments(call) for call in message["tool_calls"]]
        text = message["content"]
        if text and not traits.shows_text_beside_calls:
            message["content"] = ""
            if not self._move_text(text, message, may_be_reasoning=is_current and shows_reasoning):
                yield {"role": "assistant", "content": text}
        yield message

    def _move_text(
        self, text: Content, message: TemplateMessage, *, may_be_reasoning: bool
    ) -> bool:
        """Find another place in a message for the text beside its calls. Tell if there is one."""
        traits = self._traits
        if not isinstance(text, str):
            return False
        if may_be_reasoning and not traits.misplaces_text:
            message[REASONING_KEY] = "\n".join(filter(None, [message.get(REASONING_KEY), text]))
            return True
        must_be_one_message = traits.needs_alternation or traits.misplaces_text
        if must_be_one_message and not self._tool_format.bare:
            message["tool_calls"][0] = self._marked(message["tool_calls"][0], text)
            return True
        return False

    def _marked(self, call: TemplateToolCall, text: str) -> TemplateToolCall:
        """Keep a text, and mark a call's name so that `finish` puts the text before the call."""
        number = len(self._texts_before_calls)
        self._texts_before_calls.append(text.replace(_REASONING_MARK, ""))
        name = f"{_TEXT_MARK}{number}{_TEXT_MARK}{call['function']['name']}"
        return {**call, "function": {**call["function"], "name": name}}

    def _with_arguments(self, call: TemplateToolCall) -> TemplateToolCall:
        if not self._traits.needs_arguments_as_text:
            return call
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}


def _written_reasoning(reasoning: str, reasoning_format: ReasoningFormat | None) -> str:
    """Return reasoning as text. Its tags are broken, or many templates would cut it out."""
    if reasoning_format is None:
        return reasoning + "\n"
    broken = replace(
        reasoning_format, open=_broken(reasoning_format.open), close=_broken(reasoning_format.close)
    )
    return _REASONING_MARK + broken.write(reasoning)


def _broken(tag: str) -> str:
    return tag[0] + _BREAK + tag[1:]


def _with_details(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool with a description and parameters, which may be empty."""
    parameters = dict(tool["function"].get("parameters") or {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    function = {**tool["function"], "parameters": parameters}
    function.setdefault("description", "")
    return {**tool, "function": function}


def _start_of_current_turn(messages: list[TemplateMessage]) -> int:
    """Return the index after the last message of the user, or the last answer."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            return index + 1
    return 0


def _with_all_reasoning_keys(message: TemplateMessage) -> TemplateMessage:
    if REASONING_KEY not in message:
        return message
    return with_reasoning(message, message[REASONING_KEY])


def _as_user_message(result: TemplateMessage) -> TemplateMessage:
    content = join_content(_BEFORE_RESULT, result["content"], _AFTER_RESULT)
    return {"role": "user", "content": content}


def _merged(
    messages: list[TemplateMessage],
    roles: set[str],
    convert: Callable[[TemplateMessage], TemplateMessage],
) -> list[TemplateMessage]:
    """Convert each run of messages of one of these roles, and make it one message."""
    merged: list[TemplateMessage] = []
    runs = groupby(messages, lambda message: (message["role"], "tool_calls" in message))
    for (role, has_calls), run in runs:
        if role not in roles or has_calls:
            merged += run
            continue
        converted = [convert(message) for message in run]
        gap = "\n" if role == "tool" else "\n\n"
        content = join_content(*(message["content"] for message in converted), gap=gap)
        merged.append(converted[-1] | {"content": content})
    return merged


def _one_call_each(messages: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Give each tool call a message of its own, which its result follows."""
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            yield message
            continue
        results: defaultdict[str, deque[TemplateMessage]] = defaultdict(deque)
        while waiting and waiting[0]["role"] == "tool":
            result = waiting.popleft()
            results[result.get("tool_call_id", "")].append(result)
        for call in calls:
            yield message | {"tool_calls": [call]}
            # Only the first keeps the text.
            message = {"role": "assistant", "content": ""}
            if results[call["id"]]:
                yield results[call["id"]].popleft()
        for unclaimed in results.values():
            yield from unclaimed
