"""The messages of a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import model_validator

from backends.chat.parts import KIND_OF_PART, source_of
from gateway.http.fields import WireModel

MESSAGE_COUNT = {"messages": ("messages", "messages")}


class ContentPart(WireModel):
    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> ContentPart:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs text")
        return self


class CalledFunction(WireModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(WireModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(WireModel):
    refused = {"audio": (), "function_call": ()}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


def media_in(messages: Any) -> Iterator[str]:
    """The sources of the images and videos in messages that may have any shape."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            if isinstance(kind, str) and kind in KIND_OF_PART and (source := source_of(part)):
                yield source
