"""A request's input items, as chat messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import orjson
from pydantic import BeforeValidator, Discriminator, Field, Tag

from backends.contract.request import FREE_INPUT
from gateway.dialects.conversation import (
    OpenSeal,
    content_of,
    file_part,
    image_part,
    past_call,
    text_part,
)
from gateway.dialects.reply import Json
from gateway.dialects.responses.tools import TOOL_SEARCH, OfferedTool, callees_of, full_name
from gateway.dialects.tool_search import describe_found
from gateway.http.fields import WireModel

# Calls and results of OpenAI's own tools, and its encrypted summaries.
_HOSTED = re.compile(
    r"\w{1,64}_(call|output)|mcp_\w{1,64}|program|(context_)?compaction|compaction_summary"
)
_CLIENT_CALLS = re.compile(r"(function|custom_tool)_call(_output)?")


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
    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = Field(None, description="An upload, which this server cannot read.")
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def plain(self) -> Json:
        if self.image_url is None:
            return file_part(self.file_id, None)
        return image_part(self.image_url, "high" if self.detail == "original" else self.detail)


class FilePart(Part):
    """No model here reads files. In a history, the model gets a note in its place."""

    type: Literal["input_file"]
    filename: str | None = Field(None, description="The file's name.")
    file_data: str | None = Field(None, description="The file, as a data URL.")
    file_url: str | None = Field(None, description="The file's address, which is not fetched.")

    def plain(self) -> Json:
        return file_part(self.filename or self.file_url, self.file_data)


class VideoPart(Part):
    type: Literal["input_video"]
    video_url: str = Field(description="The video's address, or a data URL.")

    def plain(self) -> Json:
        return {"type": "video_url", "video_url": {"url": self.video_url}}


class AudioPart(Part):
    """No model here hears. In a history, the model gets a note in its place."""

    type: Literal["input_audio"]
    input_audio: dict[str, Any] = Field({}, description="The sound's data and format.")

    def plain(self) -> Json:
        return {"type": self.type, "input_audio": self.input_audio}


AnyPart = Annotated[
    TextPart | RefusalPart | ImagePart | FilePart | VideoPart | AudioPart,
    Field(discriminator="type"),
]
Content = str | list[AnyPart]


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

    def text(self, open_seal: OpenSeal) -> str:
        whole, summary = ("\n".join(p.text for p in each) for each in (self.content, self.summary))
        return whole or open_seal(self.encrypted_content) or summary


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


class SearchCallItem(Item):
    type: Literal["tool_search_call"]
    execution: Literal["client"] = Field(description="Who ran the search.")
    call_id: str
    arguments: dict[str, Any] = {}

    def plain(self) -> Json:
        return past_call(self.call_id, TOOL_SEARCH, orjson.dumps(self.arguments).decode())


class SearchResultItem(Item):
    type: Literal["tool_search_output"]
    execution: Literal["client"] = Field(description="Who ran the search.")
    call_id: str
    tools: list[OfferedTool]

    @property
    def output(self) -> str:
        return describe_found(each.definition() for each in callees_of(self.tools))


class HostedItem(WireModel):
    """What OpenAI's own tools did, or its encrypted summary. It is reported, and left out unless
    it is a call that the client has answered."""

    type: str
    call_id: Any = None
    action: Any = Field(None, description="What a call asked for.")

    def as_call(self) -> CallItem:
        arguments = orjson.dumps(self.action if isinstance(self.action, dict) else {}).decode()
        name = self.type.removesuffix("_call")
        return CallItem(type="function_call", call_id=self.call_id, name=name, arguments=arguments)

    def ignored(self) -> Iterator[tuple[str, bool]]:
        yield self.type, True


def _kind_of_item(item: Any) -> str:
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    kind = str(fields.get("type"))
    is_clients_search = kind.startswith(TOOL_SEARCH) and fields.get("execution") == "client"
    if is_clients_search or _CLIENT_CALLS.fullmatch(kind) or not _HOSTED.fullmatch(kind):
        return "client item"
    return "hosted item"


def _with_type(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


AnyCall = CallItem | SearchCallItem
ClientItem = Annotated[
    MessageItem | ReasoningItem | AnyCall | ResultItem | SearchResultItem,
    Field(discriminator="type"),
]
InputItem = Annotated[
    Annotated[ClientItem, Tag("client item")] | Annotated[HostedItem, Tag("hosted item")],
    Discriminator(_kind_of_item),
    BeforeValidator(_with_type),
]


def messages_of(items: Sequence[InputItem], open_seal: OpenSeal) -> list[Json]:
    """One turn of the model is several items here, and one message for a template."""
    messages: list[Json] = []
    answered = {each.call_id for each in items if isinstance(each, ResultItem)}
    for item in items:
        if isinstance(item, HostedItem):
            if not (isinstance(item.call_id, str) and item.call_id in answered):
                continue
            item = item.as_call()
        if isinstance(item, ResultItem | SearchResultItem):
            parts = _parts(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _parts(item.content)})
        else:
            if not (messages and _goes_on(messages[-1], item)):
                messages.append({"role": "assistant", "content": []})
            _add(messages[-1], item, open_seal)
    for message in messages:
        message["content"] = content_of(message["content"])
        if thoughts := message.pop("thoughts", None):
            message["reasoning_content"] = "\n".join(thoughts)
    return messages


def _goes_on(message: Json, item: InputItem) -> bool:
    """Nothing may come between calls and their results."""
    is_open = isinstance(item, AnyCall) or "tool_calls" in message or not message["content"]
    return message["role"] == "assistant" and is_open


def _add(message: Json, item: MessageItem | ReasoningItem | AnyCall, open_seal: OpenSeal) -> None:
    if isinstance(item, MessageItem):
        message["content"] += _parts(item.content)
    elif isinstance(item, AnyCall):
        message.setdefault("tool_calls", []).append(item.plain())
    elif thought := item.text(open_seal):
        message.setdefault("thoughts", []).append(thought)
