"""A request's turns and their content blocks, as chat messages."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import Discriminator, Field, Tag

from backends.contract.messages import ContentPart, Message, MessageToolCall
from backends.contract.sender import IgnoredFields
from gateway.dialects.conversation import (
    content_of,
    file_part,
    image_part,
    past_tool_call,
    text_part,
)
from gateway.dialects.parsing import ParseContext
from gateway.http.fields import WireModel

# One coding agent opens with this, and it differs in each conversation.
_BILLING = "x-anthropic-billing-header"
_HOSTED = re.compile(r"\w{1,64}_tool_(use|result|listing)|container_upload|fallback")


class Block(WireModel):
    reported_unless = {"cache_control": (), "citations": ([], {"enabled": False})}


class TextBlock(Block):
    type: Literal["text"]
    text: str

    def parts(self) -> list[ContentPart]:
        return [text_part(self.text)]


class InlineSource(WireModel):
    type: Literal["base64"]
    media_type: str = Field(max_length=100)
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(WireModel):
    type: Literal["url"]
    url: str


class UploadSource(WireModel):
    type: Literal["file"]
    file_id: str = Field(description="An upload to Anthropic, which this server cannot read.")


class ImageBlock(Block):
    refused_unless = {"transformations": ({},)}

    type: Literal["image"]
    source: InlineSource | UrlSource | UploadSource = Field(discriminator="type")

    def parts(self) -> list[ContentPart]:
        if isinstance(self.source, UploadSource):
            return [file_part(self.source.file_id, None)]
        return [image_part(self.source.url)]


class TextSource(WireModel):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    data: str


class BlocksSource(WireModel):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]]


DocumentSource = TextSource | BlocksSource | InlineSource | UrlSource | UploadSource


class DocumentBlock(Block):
    type: Literal["document"]
    source: DocumentSource = Field(discriminator="type")
    title: str = ""
    context: str = ""

    def parts(self) -> list[ContentPart]:
        about = [text_part(text) for text in (self.title, self.context) if text]
        return about + self._contents()

    def _contents(self) -> list[ContentPart]:
        source = self.source
        if isinstance(source, TextSource):
            return [text_part(source.data)] if source.data else []
        if isinstance(source, BlocksSource):
            return _parts(source.content)
        if isinstance(source, UploadSource):
            return [file_part(source.file_id, None)]
        return [file_part(self.title or "document.pdf", source.url)]


class SearchResultBlock(Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextBlock]

    def parts(self) -> list[ContentPart]:
        return [text_part(self.title), text_part(self.source), *_parts(self.content)]


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    tool_name: str


class CompactionBlock(Block):
    """Anthropic's summary of the turns before it."""

    reported_unless = {**Block.reported_unless, "encrypted_content": (), "signature": ()}

    type: Literal["compaction"]
    content: str = ""

    def parts(self) -> list[ContentPart]:
        return [text_part(self.content)] if self.content else []


class HostedBlock(WireModel):
    """A tool call or a result of a tool that Anthropic ran. It is left out, and reported."""

    type: str

    def ignored_fields(self) -> Iterator[tuple[str, bool]]:
        yield self.type, True


ReadableBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | CompactionBlock
# From a tool's name to what the model reads where a search has found that tool.
DescribeTool = Callable[[str], str]


class ToolUseBlock(Block):
    reported_unless = {**Block.reported_unless, "caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}

    def tool_call(self) -> MessageToolCall:
        return past_tool_call(self.id, self.name, orjson.dumps(self.input).decode())


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | list[Annotated[ReadableBlock | ToolReferenceBlock, Field(discriminator="type")]]
    ) = ""
    is_error: bool = False

    def message(self, describe_tool: DescribeTool) -> Message:
        # No template has a place of its own for the flag.
        parts = [text_part("Error:")] if self.is_error else []
        parts += _parts(self.content, describe_tool)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content_of(parts)}


class ThinkingBlock(Block):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


def _kind_of_block(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    is_hosted = isinstance(kind, str) and _HOSTED.fullmatch(kind)
    return "hosted block" if is_hosted else "client block"


ClientBlock = Annotated[
    ReadableBlock | ToolReferenceBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock,
    Field(discriminator="type"),
]
AnyBlock = Annotated[
    Annotated[ClientBlock, Tag("client block")] | Annotated[HostedBlock, Tag("hosted block")],
    Discriminator(_kind_of_block),
]


def _parts(
    content: str | Sequence[WireModel], describe_tool: DescribeTool = str
) -> list[ContentPart]:
    """Return the content parts of the blocks that a model reads as a message's text."""
    if isinstance(content, str):
        return [text_part(content)]
    parts: list[ContentPart] = []
    for block in content:
        if isinstance(block, ToolReferenceBlock):
            parts.append(text_part(describe_tool(block.tool_name)))
        elif isinstance(block, ReadableBlock):
            parts += block.parts()
    return parts


class Turn(WireModel):
    reported_unless = {"cache_control": ()}

    role: Literal["user", "assistant", "system"]
    content: str | list[AnyBlock]

    def messages(self, describe_tool: DescribeTool, context: ParseContext) -> list[Message]:
        """Return a message for each tool result in the turn, and one for all else in it."""
        blocks = [] if isinstance(self.content, str) else self.content
        results = []
        tool_calls = []
        reasoning = []
        for block in blocks:
            if isinstance(block, ToolResultBlock):
                results.append(block.message(describe_tool))
            elif isinstance(block, ToolUseBlock):
                tool_calls.append(block.tool_call())
            elif isinstance(block, ThinkingBlock):
                reasoning.append(block.thinking or context.unseal(block.signature))
        parts = _parts(self.content, describe_tool)
        if results and not (parts or tool_calls or any(reasoning)):
            return results
        message: Message = {"role": self.role, "content": content_of(parts)}
        if tool_calls:
            message["tool_calls"] = tool_calls
        if any(reasoning):
            message["reasoning_content"] = "\n".join(filter(None, reasoning))
        return [*results, message]


def system_messages(system: str | Sequence[TextBlock], ignored: IgnoredFields) -> list[Message]:
    """Return the system prompt as a list of one message, or of none if it is empty."""
    texts = [part["text"] for part in _parts(system)]
    if texts and texts[0].startswith(f"{_BILLING}:"):
        ignored.add(f"system.{_BILLING}")
        texts[0] = texts[0].partition("\n")[2]
    text = "\n".join(filter(None, texts))
    return [{"role": "system", "content": text}] if text else []
