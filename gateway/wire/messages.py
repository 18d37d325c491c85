"""The messages of a chat request."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import model_validator

from gateway.wire.fields import WireModel


class ContentPart(WireModel):
    type: str
    text: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> ContentPart:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs text")
        return self


class Message(WireModel):
    refused = {"audio": (), "function_call": (), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)
