"""Ollama's messages, as chat messages."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator

from backends.contract.messages import Message, MessageToolCall
from gateway.dialects.conversation import content_of, image_part, past_tool_call, text_part
from gateway.http.fields import Integer, WireModel


class OllamaFunction(WireModel):
    index: Integer | None = None
    name: str
    arguments: dict[str, Any] | str = {}

    @property
    def text(self) -> str:
        given = self.arguments
        return given if isinstance(given, str) else orjson.dumps(given).decode()


class OllamaCall(WireModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: OllamaFunction


def _lower(role: Any) -> Any:
    return role.lower() if isinstance(role, str) else role


class OllamaMessage(WireModel):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[OllamaCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


def messages_of(given: Sequence[OllamaMessage]) -> list[Message]:
    """Convert messages, making up the ids of tool calls where they have none."""
    messages = []
    unanswered = _UnansweredToolCalls([])
    for number, turn in enumerate(given):
        parts = [*map(image_part, turn.images), text_part(turn.content)]
        message: Message = {"role": turn.role, "content": content_of(parts)}
        if turn.thinking:
            message["reasoning_content"] = turn.thinking
        if turn.tool_calls:
            message["tool_calls"] = _tool_calls(turn, number)
            unanswered = _UnansweredToolCalls(message["tool_calls"])
        if turn.tool_name:
            message["name"] = turn.tool_name
        if turn.role == "tool":
            answered = turn.tool_call_id or unanswered.first(turn.tool_name) or f"call_{number}"
            unanswered.discard(answered)
            message["tool_call_id"] = answered
        messages.append(message)
    return messages


def _tool_calls(turn: OllamaMessage, number: int) -> list[MessageToolCall]:
    tool_calls = []
    for index, given in enumerate(turn.tool_calls):
        tool_call_id = given.id or f"call_{number}_{index}"
        tool_calls.append(past_tool_call(tool_call_id, given.function.name, given.function.text))
    return tool_calls


class _UnansweredToolCalls:
    """The tool calls of one message that have no result yet."""

    def __init__(self, tool_calls: Sequence[MessageToolCall]) -> None:
        self._ids = {tool_call["id"] for tool_call in tool_calls}
        # The name "" has all of them.
        self._ids_by_name: defaultdict[str, deque[str]] = defaultdict(deque)
        for tool_call in tool_calls:
            self._ids_by_name[""].append(tool_call["id"])
            self._ids_by_name[tool_call["function"]["name"]].append(tool_call["id"])

    def first(self, name: str) -> str | None:
        """Return the id of the first one of this function or, without a name, of any."""
        ids = self._ids_by_name[name]
        while ids and ids[0] not in self._ids:
            ids.popleft()
        return ids[0] if ids else None

    def discard(self, tool_call_id: str) -> None:
        self._ids.discard(tool_call_id)
