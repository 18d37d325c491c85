"""The messages of a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import model_validator

from backends.chat.messages.parts import (
    KIND_OF_PART,
    KIND_OF_UNREADABLE_PART,
    PART_KEYS,
    source_of,
    unreadable_data_of,
)
from backends.contract.request import Chat
from gateway.dialects.openai.reasoning import ThinkingFields
from gateway.dialects.openai.tools import ToolFields
from gateway.http.fields import WireModel


class ContentPart(WireModel):
    hints = {"cache_control": (), "signature": (), "annotations": ([],)}

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> ContentPart:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs text")
        return self

    def strangers(self) -> Iterator[str]:
        if self.type in KIND_OF_UNREADABLE_PART:
            # The backend refuses or reports the whole part.
            return
        known = PART_KEYS if self.type in KIND_OF_PART else ("reasoning",)
        for name in super().strangers():
            if name not in known:
                yield name
            elif isinstance(inner := getattr(self, name), dict):
                yield from (f"{name}.{key}" for key in inner if key not in known)


class CalledFunction(WireModel):
    name: str
    arguments: str | dict[str, Any] = ""


class PastCall(WireModel):
    # Clients that assemble a stream leave it in.
    index: int | None = None
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(WireModel):
    refused = {"audio": (), "function_call": ()}
    hints = {"cache_control": (), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    # DeepSeek's and Mistral's way to have the last message continued.
    prefix: bool | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Message:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def strangers(self) -> tuple[()]:
        """The backend reports those that its template does not read."""
        return ()

    def plain(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={*self.hints, "prefix"})


class ConversationFields(ToolFields, ThinkingFields):
    """All that decides a chat's prompt, besides its messages."""

    counted = {"messages": ("messages", "messages"), "tools": ("tools", "tools")}

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, messages: list[Message]) -> Chat:
        continues = self.continue_final_message or bool(messages and messages[-1].prefix)
        opens_turn = self.add_generation_prompt
        chat = Chat(
            [message.plain() for message in messages],
            add_generation_prompt=not continues if opens_turn is None else opens_turn,
            continue_final_message=continues,
            tools=self.chosen_tools(),
        )
        return self.with_thinking(chat)


def media_in(messages: Any) -> Iterator[str]:
    """The sources of the attachments in messages that may have any shape."""
    for message in messages if isinstance(messages, list) else ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            if not isinstance(kind, str):
                continue
            if kind in KIND_OF_PART:
                yield source_of(part) or ""
            elif kind in KIND_OF_UNREADABLE_PART:
                yield unreadable_data_of(part) or ""
