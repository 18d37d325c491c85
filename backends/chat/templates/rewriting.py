"""Says in another way what a template would leave out of a conversation with tools."""

from __future__ import annotations

import json
import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from backends.chat.formats.families.hermes import FORMAT as GENERIC
from backends.chat.formats.reasoning_format import ReasoningFormat
from backends.chat.messages.normalising import (
    REASONING_KEY,
    TemplateMessage,
    TemplateToolCall,
    join_content,
    with_reasoning,
)
from backends.chat.templates.instructions import ROLES, place_instructions
from backends.chat.templates.traits import Traits, in_parts

_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, reply with:\n{call}"
RESULT_TAGS = _BEFORE_RESULT, _AFTER_RESULT = "<tool_response>", "</tool_response>"
_ABOUT_RESULTS = f"\nIts result will follow in {_BEFORE_RESULT} tags."
_SAMPLE = {"id": "0", "function": {"name": "function_name", "arguments": {"argument": "value"}}}
# Secret digits that pass through a template, and tell `finish` where to work.
_THOUGHT_MARK, _TEXT_MARK, _BREAK = (f"{secrets.randbits(128):039d}" for _ in range(3))


class Rewritten:
    """Render `messages` and `tools`, and hand the result to `finish`."""

    def __init__(
        self,
        messages: Sequence[TemplateMessage],
        tools: Sequence[Mapping[str, Any]],
        traits: Traits,
        default_system: Callable[[], str],
    ) -> None:
        self._traits, self._form = traits, traits.tool_format or GENERIC
        is_known = traits.tool_format is not None
        self._writes_calls = not (is_known and traits.calls)
        self._writes_results = not (is_known and traits.results)
        self._texts_before_calls: list[str] = []
        turns = [self._named(each) for each in messages]
        self.tools = list(tools) if is_known and traits.tools else []
        if tools and not self.tools:
            turns = self._with_tools_listed(turns, tools, default_system)
        if traits.needs_tool_details:
            self.tools = [{**each, "function": _detailed(each["function"])} for each in self.tools]
        turns = list(self._with_calls_shown(place_instructions(turns, traits)))
        if not (self._writes_calls or traits.several_calls):
            turns = list(_one_call_each(turns))
        if self._writes_results:
            turns = _merged(turns, {"tool"}, _as_user_turn)
        if traits.needs_alternation:
            turns = _merged(turns, {"user", "assistant"}, lambda message: message)
        turns = [_with_all_thought_keys(each) for each in turns]
        self.messages = in_parts(turns) if traits.needs_parts else turns

    def finish(self, rendered: str) -> str:
        *pieces, last = rendered.replace(_BREAK, "").split(_THOUGHT_MARK)
        rendered = "".join([*map(self._without_empty_thought, pieces), last])
        first, *pieces = rendered.split(_TEXT_MARK)
        finished = [first]
        # A template may write a call's name again with its result.
        unplaced = dict(enumerate(self._texts_before_calls))
        for number, rest in zip(pieces[::2], pieces[1::2], strict=True):
            before, marker, head = finished.pop().rpartition(self._form.marker)
            finished += [before, unplaced.pop(int(number), ""), marker, head, rest]
        return "".join(finished)

    def _without_empty_thought(self, text: str) -> str:
        """Some templates put one before every answer, and ours comes next."""
        form = self._traits.reasoning_format
        assert form is not None
        empty = rf"{re.escape(form.open)}\s*{re.escape(form.close)}\s*\Z"
        return text[:-64] + re.sub(empty, "", text[-64:])

    def _named(self, message: TemplateMessage) -> TemplateMessage:
        if message["role"] != "user" or self._traits.names or not message.get("name"):
            return message
        content = join_content(message["name"] + ":", message["content"], gap=" ")
        return {**message, "content": content}

    def _with_tools_listed(
        self,
        turns: list[TemplateMessage],
        tools: Sequence[Mapping[str, Any]],
        default_system: Callable[[], str],
    ) -> list[TemplateMessage]:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listed, call=self._form.write([_SAMPLE]))
        text += _ABOUT_RESULTS * self._writes_results
        if turns[0]["role"] not in ROLES:
            turns = [{"role": "system", "content": default_system()}, *turns]
        return [turns[0] | {"content": join_content(turns[0]["content"], text)}, *turns[1:]]

    def _with_calls_shown(self, turns: list[TemplateMessage]) -> Iterator[TemplateMessage]:
        in_this_turn = sum(1 for _ in takewhile(_is_part_of_a_turn, reversed(turns)))
        for index, message in enumerate(turns):
            if "tool_calls" in message:
                yield from self._calling(
                    message.copy(), is_current=index >= len(turns) - in_this_turn
                )
            else:
                yield message

    def _calling(self, message: TemplateMessage, *, is_current: bool) -> Iterator[TemplateMessage]:
        traits, form = self._traits, self._traits.reasoning_format
        shows_thought = traits.thought_beside_calls and not self._writes_calls
        if not shows_thought and (thought := message.pop(REASONING_KEY, "")) and is_current:
            written = _written_thought(thought, form) if form else thought + "\n"
            message["content"] = join_content(written, message["content"], gap="")
        if self._writes_calls:
            calls = self._form.write(message.pop("tool_calls"))
            gap = "" if str(message["content"]).endswith("\n") else "\n"
            yield message | {"content": join_content(message["content"], calls, gap=gap)}
            return
        calls_given = [self._with_arguments(each) for each in message["tool_calls"]]
        if not traits.text_beside_calls and (text := message["content"]):
            message["content"] = ""
            is_one_turn = traits.needs_alternation or traits.misplaces_text
            if is_current and shows_thought and isinstance(text, str) and not traits.misplaces_text:
                message[REASONING_KEY] = "\n".join(filter(None, [message.get(REASONING_KEY), text]))
            elif is_one_turn and not self._form.bare and isinstance(text, str):
                # No turn can come between, so the text goes straight into the prompt.
                function = calls_given[0]["function"]
                name = f"{_TEXT_MARK}{len(self._texts_before_calls)}{_TEXT_MARK}{function['name']}"
                calls_given[0] = calls_given[0] | {"function": function | {"name": name}}
                self._texts_before_calls.append(text.replace(_THOUGHT_MARK, ""))
            else:
                yield {"role": "assistant", "content": text}
        yield message | {"tool_calls": calls_given}

    def _with_arguments(self, call: TemplateToolCall) -> TemplateToolCall:
        arguments = call["function"]["arguments"]
        if not self._traits.needs_arguments_as_text:
            return call
        text = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}


def _written_thought(thought: str, form: ReasoningFormat) -> str:
    """Its tags are broken, or the many templates that cut thoughts out would find them."""
    opening, closing = (tag[0] + _BREAK + tag[1:] for tag in (form.open, form.close))
    return _THOUGHT_MARK + replace(form, open=opening, close=closing).write(thought)


def _detailed(function: Mapping[str, Any]) -> dict[str, Any]:
    detailed = {**function, "parameters": dict(function.get("parameters") or {})}
    detailed.setdefault("description", "")
    detailed["parameters"].setdefault("type", "object")
    detailed["parameters"].setdefault("properties", {})
    return detailed


def _is_part_of_a_turn(message: TemplateMessage) -> bool:
    return "tool_calls" in message or message["role"] not in ("user", "assistant")


def _with_all_thought_keys(message: TemplateMessage) -> TemplateMessage:
    if REASONING_KEY not in message:
        return message
    return with_reasoning(message, message[REASONING_KEY])


def _as_user_turn(result: TemplateMessage) -> TemplateMessage:
    content = join_content(_BEFORE_RESULT, result["content"], _AFTER_RESULT)
    return {"role": "user", "content": content}


def _merged(
    turns: list[TemplateMessage],
    roles: set[str],
    convert: Callable[[TemplateMessage], TemplateMessage],
) -> list[TemplateMessage]:
    """Each run of messages of one of these roles becomes one message."""
    merged: list[TemplateMessage] = []
    for (role, has_calls), run in groupby(turns, lambda each: (each["role"], "tool_calls" in each)):
        if role not in roles or has_calls:
            merged += run
            continue
        parts, gap = list(map(convert, run)), "\n" if role == "tool" else "\n\n"
        merged.append(
            parts[-1] | {"content": join_content(*(p["content"] for p in parts), gap=gap)}
        )
    return merged


def _one_call_each(turns: list[TemplateMessage]) -> Iterator[TemplateMessage]:
    """Each call becomes a message, which its own result follows."""
    waiting = deque(turns)
    while waiting:
        if len(calls := (message := waiting.popleft()).get("tool_calls", [])) < 2:
            yield message
            continue
        results = defaultdict[str, deque[TemplateMessage]](deque)
        while waiting and waiting[0]["role"] == "tool":
            results[waiting[0].get("tool_call_id", "")].append(waiting.popleft())
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if own := results[call["id"]]:
                yield own.popleft()
        yield from (result for unclaimed in results.values() for result in unclaimed)
