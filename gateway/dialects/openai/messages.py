"""The messages of a chat request."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import model_validator

from gateway.http.fields import WireModel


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
