"""Ollama's messages, as chat messages."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator

from gateway.dialects.conversation import content_of, image_part, past_call, text_part
from gateway.dialects.reply import Json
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


def messages_of(given: Sequence[OllamaMessage]) -> list[Json]:
    """A result without an id answers the first open call of its name or, with none, of any."""
    messages: list[Json] = []
    unanswered: dict[str, None] = {}
    of_name = defaultdict[str, deque[str]](deque)
    for number, each in enumerate(given):
        parts = [*map(image_part, each.images), text_part(each.content)]
        calls = [
            past_call(call.id or f"call_{number}_{at}", call.function.name, call.function.text)
            for at, call in enumerate(each.tool_calls)
        ]
        beside = {"reasoning_content": each.thinking, "tool_calls": calls, "name": each.tool_name}
        if calls:
            unanswered = dict.fromkeys(call["id"] for call in calls)
            of_name.clear()
        for call in calls:
            for name in ("", call["function"]["name"]):
                of_name[name].append(call["id"])
        if each.role == "tool":
            waiting = of_name[each.tool_name]
            while waiting and waiting[0] not in unanswered:
                waiting.popleft()
            answered = each.tool_call_id or (waiting[0] if waiting else f"call_{number}")
            unanswered.pop(answered, None)
            beside["tool_call_id"] = answered
        message = {"role": each.role, "content": content_of(parts)}
        messages.append(message | {key: value for key, value in beside.items() if value})
    return messages
