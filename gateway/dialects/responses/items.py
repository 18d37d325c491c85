"""A request's input items, as chat messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Discriminator, Field, Tag

from backends.contract.messages import ContentPart, Message, MessageToolCall, Role
from backends.contract.request import FREE_INPUT
from gateway.dialects.conversation import (
    content_of,
    file_part,
    image_part,
    past_tool_call,
    text_part,
)
from gateway.dialects.parsing import ParseContext
from gateway.dialects.responses.tools import (
    TOOL_SEARCH,
    OfferedTool,
    definitions_of,
    full_name,
    functions_of,
)
from gateway.dialects.tool_search import describe_found
from gateway.http.fields import WireModel

# Calls and results of OpenAI's own tools, and its encrypted summaries.
_HOSTED = re.compile(
    r"\w{1,64}_(call|output)|mcp_\w{1,64}|program|(context_)?compaction|compaction_summary"
)
_CLIENT_CALLS = re.compile(r"(function|custom_tool)_call(_output)?")


class Part(WireModel):
    reported_unless = {"annotations": ([],), "logprobs": ([],), "prompt_cache_breakpoint": ()}


class TextPart(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def content_part(self) -> ContentPart:
        return text_part(self.text)


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str

    def content_part(self) -> ContentPart:
        return text_part(self.refusal)


class ImagePart(Part):
    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = Field(None, description="An upload, which this server cannot read.")
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def content_part(self) -> ContentPart:
        if self.image_url is None:
            return file_part(self.file_id, None)
        return image_part(self.image_url, "high" if self.detail == "original" else self.detail)


class FilePart(Part):
    """A PDF. The model gets its text and, if it sees, pictures of the pages that have none."""

    type: Literal["input_file"]
    filename: str | None = Field(None, description="The file's name.")
    file_data: str | None = Field(None, description="The file, as a data URL or bare base64.")
    file_url: str | None = Field(None, description="The file's address.")
    file_id: str | None = Field(None, description="An upload, which this server cannot read.")
    detail: Literal["auto", "low", "high"] = Field("auto", description="Of scanned pages.")

    def content_part(self) -> ContentPart:
        return file_part(
            self.filename or self.file_id, self.file_data or self.file_url, self.detail
        )


class VideoPart(Part):
    type: Literal["input_video"]
    video_url: str = Field(description="The video's address, or a data URL.")

    def content_part(self) -> ContentPart:
        return {"type": "video_url", "video_url": {"url": self.video_url}}


class AudioPart(Part):
    """Audio, which no model here hears. In a history, the model gets a note in its place."""

    type: Literal["input_audio"]
    input_audio: dict[str, Any] = Field({}, description="The sound's data and format.")

    def content_part(self) -> ContentPart:
        return {"type": self.type, "input_audio": self.input_audio}


AnyPart = Annotated[
    TextPart | RefusalPart | ImagePart | FilePart | VideoPart | AudioPart,
    Field(discriminator="type"),
]
Content = str | list[AnyPart]


def _parts(content: Content) -> list[ContentPart]:
    if isinstance(content, str):
        return [text_part(content)]
    return [part.content_part() for part in content]


class Item(WireModel):
    # They only say where it came from.
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    reported_unless = {"phase": ()}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[TextPart] = []
    summary: list[TextPart] = []
    encrypted_content: str = ""

    def text(self, context: ParseContext) -> str:
        """Return the fullest form of the reasoning that the item has."""
        whole = "\n".join(part.text for part in self.content)
        summary = "\n".join(part.text for part in self.summary)
        return whole or context.unseal(self.encrypted_content) or summary


class CallItem(Item):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def tool_call(self) -> MessageToolCall:
        arguments = self.arguments
        if self.type == "custom_tool_call":
            arguments = orjson.dumps({FREE_INPUT: self.input}).decode()
        return past_tool_call(self.call_id, full_name(self.namespace, self.name), arguments)


class ResultItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content
    name: str | None = None
    namespace: str | None = None


class SearchCallItem(Item):
    type: Literal["tool_search_call"]
    execution: Literal["client"] = Field(description="Who ran the search.")
    call_id: str
    arguments: dict[str, Any] = {}

    def tool_call(self) -> MessageToolCall:
        return past_tool_call(self.call_id, TOOL_SEARCH, orjson.dumps(self.arguments).decode())


class SearchResultItem(Item):
    type: Literal["tool_search_output"]
    execution: Literal["client"] = Field(description="Who ran the search.")
    call_id: str
    tools: list[OfferedTool]

    @property
    def output(self) -> str:
        return describe_found(definitions_of(list(functions_of(self.tools))))


class HostedItem(WireModel):
    """What OpenAI's own tools did, or its encrypted summary.

    It is reported, and left out unless it is a tool call that the client has answered.
    """

    type: str
    call_id: Any = None
    action: Any = Field(None, description="What a call asked for.")

    def as_call_item(self) -> CallItem:
        arguments = orjson.dumps(self.action if isinstance(self.action, dict) else {}).decode()
        name = self.type.removesuffix("_call")
        return CallItem(type="function_call", call_id=self.call_id, name=name, arguments=arguments)

    def ignored_fields(self) -> Iterator[tuple[str, bool]]:
        yield self.type, True


def _kind_of_item(item: Any) -> str:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    kind = str(fields.get("type"))
    is_clients_search = kind.startswith(TOOL_SEARCH) and fields.get("execution") == "client"
    if is_clients_search or _CLIENT_CALLS.fullmatch(kind) or not _HOSTED.fullmatch(kind):
        return "client item"
    return "hosted item"


def with_type(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


AnyCallItem = CallItem | SearchCallItem
ClientItem = Annotated[
    MessageItem | ReasoningItem | AnyCallItem | ResultItem | SearchResultItem,
    Field(discriminator="type"),
]
InputItem = Annotated[
    Annotated[ClientItem, Tag("client item")] | Annotated[HostedItem, Tag("hosted item")],
    Discriminator(_kind_of_item),
    BeforeValidator(with_type),
]


@dataclass
class _Turn:
    """A message that is being put together from items."""

    role: Role
    parts: list[ContentPart] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    tool_calls: list[MessageToolCall] = field(default_factory=list)
    tool_call_id: str | None = None

    def takes(self, item: MessageItem | ReasoningItem | AnyCallItem) -> bool:
        """Return whether the model's next item belongs to this turn."""
        if self.role != "assistant":
            return False
        # Nothing may come between tool calls and their results.
        return isinstance(item, AnyCallItem) or bool(self.tool_calls) or not self.parts

    def add(self, item: MessageItem | ReasoningItem | AnyCallItem, context: ParseContext) -> None:
        if isinstance(item, MessageItem):
            self.parts += _parts(item.content)
        elif isinstance(item, AnyCallItem):
            self.tool_calls.append(item.tool_call())
        elif text := item.text(context):
            self.reasoning.append(text)

    def message(self) -> Message:
        message: Message = {"role": self.role, "content": content_of(self.parts)}
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        if self.reasoning:
            message["reasoning_content"] = "\n".join(self.reasoning)
        return message


def messages_of(items: Sequence[InputItem], context: ParseContext) -> list[Message]:
    """Convert items. One turn of the model is several items here, and becomes one message."""
    turns: list[_Turn] = []
    answered = {item.call_id for item in items if isinstance(item, ResultItem)}
    for item in items:
        if isinstance(item, HostedItem):
            if not (isinstance(item.call_id, str) and item.call_id in answered):
                continue
            item = item.as_call_item()
        if isinstance(item, ResultItem | SearchResultItem):
            turns.append(_Turn("tool", _parts(item.output), tool_call_id=item.call_id))
        elif isinstance(item, MessageItem) and item.role != "assistant":
            turns.append(_Turn(item.role, _parts(item.content)))
        else:
            if not (turns and turns[-1].takes(item)):
                turns.append(_Turn("assistant"))
            turns[-1].add(item, context)
    return [turn.message() for turn in turns]
