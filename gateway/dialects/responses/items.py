"""A request's input items, as chat messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Field

from backends.contract.request import FREE_INPUT
from gateway.dialects.conversation import content_of, image_part, past_call, text_part, unsealed
from gateway.dialects.reply import Json
from gateway.dialects.responses.tools import full_name
from gateway.http.fields import WireModel


class Part(WireModel):
    hints = {"annotations": ([],), "logprobs": ([],), "prompt_cache_breakpoint": ()}


class TextPart(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def plain(self) -> Json:
        return text_part(self.text)


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str

    def plain(self) -> Json:
        return text_part(self.refusal)


class ImagePart(Part):
    refused = {"file_id": ()}

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def plain(self) -> Json:
        return image_part(self.image_url, "high" if self.detail == "original" else self.detail)


Content = str | list[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]]


def _parts(content: Content) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else [each.plain() for each in content]


class Item(WireModel):
    # They only say where it came from.
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    hints = {"phase": ()}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[TextPart] = []
    summary: list[TextPart] = []
    encrypted_content: str = ""

    @property
    def text(self) -> str:
        whole, summary = ("\n".join(p.text for p in each) for each in (self.content, self.summary))
        return whole or unsealed(self.encrypted_content) or summary


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def plain(self) -> Json:
        is_custom = self.type == "custom_tool_call"
        arguments = orjson.dumps({FREE_INPUT: self.input}).decode() if is_custom else self.arguments
        return past_call(self.call_id, full_name(self.namespace, self.name), arguments)


class ResultItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content
    name: str | None = None
    namespace: str | None = None


def _with_type(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def messages_of(items: Sequence[InputItem]) -> list[Json]:
    """One turn of the model is several items here, and one message for a template."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, ResultItem):
            parts = _parts(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
        else:
            if not (messages and _goes_on(messages[-1], item)):
                messages.append({"role": "assistant", "content": []})
            _add(messages[-1], item)
    for message in messages:
        message["content"] = content_of(message["content"])
        if thoughts := message.pop("thoughts", None):
            message["reasoning_content"] = "\n".join(thoughts)
    return messages


def _goes_on(message: Json, item: InputItem) -> bool:
    """Nothing may come between calls and their results."""
    is_open = isinstance(item, CallItem) or "tool_calls" in message or not message["content"]
    return message["role"] == "assistant" and is_open


def _add(message: Json, item: MessageItem | ReasoningItem | CallItem) -> None:
    if isinstance(item, MessageItem):
        message["content"] += _parts(item.content)
    elif isinstance(item, CallItem):
        message.setdefault("tool_calls", []).append(item.plain())
    elif thought := item.text:
        message.setdefault("thoughts", []).append(thought)
