"""A request's turns and their content blocks, as chat messages."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field

from gateway.dialects.conversation import (
    content_of,
    image_part,
    past_call,
    text_part,
    unsealed,
)
from gateway.dialects.reply import Json
from gateway.http.fields import WireModel

# One coding agent opens with this, and it differs in each conversation.
_BILLING = "x-anthropic-billing-header"


class Block(WireModel):
    hints = {"cache_control": (), "citations": ([], {"enabled": False})}


class TextBlock(Block):
    type: Literal["text"]
    text: str

    def parts(self) -> list[Json]:
        return [text_part(self.text)]


class InlineSource(WireModel):
    type: Literal["base64"]
    media_type: str = Field(max_length=100)
    data: str


class UrlSource(WireModel):
    type: Literal["url"]
    url: str


class ImageBlock(Block):
    refused = {"transformations": ({},)}

    type: Literal["image"]
    source: InlineSource | UrlSource = Field(discriminator="type")

    def parts(self) -> list[Json]:
        if isinstance(source := self.source, UrlSource):
            return [image_part(source.url)]
        return [image_part(f"data:{source.media_type};base64,{source.data}")]


class TextSource(WireModel):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class DocumentBlock(Block):
    type: Literal["document"]
    source: TextSource = Field(discriminator="type")
    title: str = ""
    context: str = ""

    def parts(self) -> list[Json]:
        return [text_part(each) for each in (self.title, self.context, self.source.data) if each]


class SearchResultBlock(Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]

    def parts(self) -> list[Json]:
        return [text_part(self.title), text_part(self.source), *_parts(self.content)]


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self) -> list[Json]:
        return [text_part(self.tool_name)]


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolUseBlock(Block):
    hints = {**Block.hints, "caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Shown, Field(discriminator="type")]] = ""
    is_error: bool = False

    def message(self) -> Json:
        # No template has a place of its own for the flag.
        parts = [text_part("Error:")] * self.is_error + _parts(self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content_of(parts)}


class ThinkingBlock(Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


AnyBlock = Annotated[
    Shown | ToolUseBlock | ToolResultBlock | ThinkingBlock, Field(discriminator="type")
]


def _parts(content: str | Sequence[Block]) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [part for block in content if isinstance(block, Shown) for part in block.parts()]


class Turn(WireModel):
    hints = {"cache_control": ()}

    role: Literal["user", "assistant", "system"]
    content: str | list[AnyBlock]

    def messages(self) -> Iterator[Json]:
        blocks = [] if isinstance(self.content, str) else self.content
        results = [each.message() for each in blocks if isinstance(each, ToolResultBlock)]
        calls = [
            past_call(each.id, each.name, orjson.dumps(each.input).decode())
            for each in blocks
            if isinstance(each, ToolUseBlock)
        ]
        thoughts = (
            each.thinking or unsealed(each.signature)
            for each in blocks
            if isinstance(each, ThinkingBlock)
        )
        beside = {"tool_calls": calls, "reasoning_content": "\n".join(filter(None, thoughts))}
        yield from results
        if (parts := _parts(self.content)) or any(beside.values()) or not results:
            message = {"role": self.role, "content": content_of(parts)}
            yield message | {key: value for key, value in beside.items() if value}


def system_message(
    system: str | Sequence[TextBlock], note_ignored: Callable[[str], object]
) -> list[Json]:
    texts = [part["text"] for part in _parts(system)]
    if texts and texts[0].startswith(f"{_BILLING}:"):
        note_ignored(f"system.{_BILLING}")
        texts[0] = texts[0].partition("\n")[2]
    text = "\n".join(filter(None, texts))
    return [{"role": "system", "content": text}] if text else []
