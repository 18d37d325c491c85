"""Checks one conversation for text that its template leaves out, whatever the probes found."""

from __future__ import annotations

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from backends.chat.messages.normalising import TemplateMessage, TemplateToolCall
from backends.chat.messages.parts import refusal

# Digits only, so that a template's filters leave it whole.
_TAG = f"{secrets.randbits(64):020d}"
_TAGGED = re.compile(rf"{_TAG}(\d{{8}})")


class TaggedConversation:
    """A copy of a conversation in which each text ends in a number of its own."""

    def __init__(
        self, messages: Sequence[TemplateMessage], tools: Sequence[Mapping[str, Any]]
    ) -> None:
        self._places: list[str] = []
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]
        self.tools = [
            {**tool, "function": self._named(tool["function"], f"tools[{index}]")}
            for index, tool in enumerate(tools)
        ]

    def check(self, rendered: str) -> None:
        """Refuse the conversation unless every number is in what the template made of this copy."""
        shown = set(map(int, _TAGGED.findall(rendered)))
        for number, place in enumerate(self._places):
            if number not in shown:
                raise refusal(f"the model's chat template would leave out {place}")

    def _tag(self, place: str) -> str:
        """Return a new tag. `place` describes where it stands, for the refusal."""
        self._places.append(place)
        return f"{_TAG}{len(self._places) - 1:08d}"

    def _message(self, message: TemplateMessage, index: int) -> TemplateMessage:
        place = f"the text of messages[{index}], whose role is {message['role']}"
        content = message["content"]
        if not isinstance(content, str):
            content = [
                part | {"text": part["text"] + self._tag(place)} if part.get("text") else part
                for part in content
            ]
        elif content.strip():
            content += self._tag(place)
        tagged: TemplateMessage = {**message, "content": content}
        if "tool_calls" in message:
            tagged["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return tagged

    def _call(self, call: TemplateToolCall) -> TemplateToolCall:
        place = f"a call of {call['function']['name']!r:.60}"
        function = call["function"]
        name = function["name"] + self._tag(place)
        tag = self._tag(f"the arguments of {place}")
        arguments = {**function["arguments"], tag: tag}
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def _named(self, function: Mapping[str, Any], place: str) -> dict[str, Any]:
        return {**function, "name": function["name"] + self._tag(place)}
