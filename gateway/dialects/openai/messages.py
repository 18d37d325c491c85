"""The messages of a chat request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, cast

from pydantic import model_validator

from backends.chat.messages.files import FILE_KEYS, FILE_PARTS, SOURCE_KEYS
from backends.chat.messages.parts import (
    KIND_OF_PART,
    KIND_OF_UNREADABLE_PART,
    PART_KEYS,
)
from backends.contract import messages as contract
from backends.contract.request import Chat
from gateway.dialects.openai.reasoning import ThinkingFields
from gateway.dialects.openai.tools import ToolFields
from gateway.http.attachments import AttachmentField
from gateway.http.fields import Counted, WireModel


def _data_paths(part_type: str) -> list[str]:
    """Return the paths at which a part of this type may have its URL or its data."""
    if part_type in KIND_OF_UNREADABLE_PART:
        return [*(f"{part_type}.{key}" for key in SOURCE_KEYS), *SOURCE_KEYS]
    kind = KIND_OF_PART[part_type]
    paths = []
    for holder in (part_type, f"{kind}_url", kind, "url", "data"):
        paths += [holder, f"{holder}.url", f"{holder}.data"]
    return paths


_DATA_BY_TYPE = {name: _data_paths(name) for name in (*KIND_OF_PART, *KIND_OF_UNREADABLE_PART)}
ATTACHMENTS = (AttachmentField("messages.content", _DATA_BY_TYPE),)


class ContentPart(WireModel):
    reported_unless = {"cache_control": (), "signature": (), "annotations": ([],)}

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[dict[str, Any]] | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> ContentPart:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs text")
        return self

    def unknown_fields(self) -> Iterator[str]:
        known: tuple[str, ...] = ("reasoning",)
        if self.type in FILE_PARTS:
            known = FILE_KEYS
        elif self.type in KIND_OF_PART:
            known = PART_KEYS
        elif self.type in KIND_OF_UNREADABLE_PART:
            # The backend refuses or reports the whole part.
            return
        for name in super().unknown_fields():
            if name not in known:
                yield name
            elif isinstance(getattr(self, name), dict):
                yield from (f"{name}.{key}" for key in getattr(self, name) if key not in known)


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
    refused_unless = {"audio": (), "function_call": ()}
    reported_unless = {"cache_control": (), "annotations": ([],)}

    role: contract.Role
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

    def unknown_fields(self) -> tuple[()]:
        # The backend reports those that its template does not read.
        return ()

    def to_message(self) -> contract.Message:
        fields = self.model_dump(exclude_none=True, exclude={*self.reported_unless, "prefix"})
        return cast(contract.Message, fields)


class ConversationFields(ToolFields, ThinkingFields):
    """All that decides a chat's prompt, besides its messages."""

    counted = {
        "messages": Counted(limit="messages", noun="messages"),
        "tools": Counted(limit="tools", noun="tools"),
    }

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def chat(self, messages: list[Message]) -> Chat:
        continues = self.continue_final_message or bool(messages and messages[-1].prefix)
        opens_turn = self.add_generation_prompt
        if opens_turn is None:
            opens_turn = not continues
        chat = Chat(
            [message.to_message() for message in messages],
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
            tools=self.chosen_tools(),
        )
        return self.with_thinking(chat)
