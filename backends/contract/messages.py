"""The messages of a conversation, in the shape of OpenAI's chat completions.

They are typed dictionaries because chat templates and upstream servers read them as JSON. Keys
that are not listed here are passed on, since a model's template may know them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, Required, TypeAlias, TypedDict, get_args

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]
ROLES: tuple[Role, ...] = get_args(Role)


class MediaUrl(TypedDict):
    # A URL, or bare base64.
    url: str
    detail: NotRequired[str]


class FileContent(TypedDict, total=False):
    filename: str
    # A URL, or bare base64.
    file_data: str
    detail: str


class ContentPart(TypedDict, total=False):
    """One part of a message's content. Its `type` says which other key it has."""

    type: Required[str]
    text: str
    refusal: str
    # Mistral's clients nest text parts in it.
    thinking: str | Sequence[ContentPart]
    reasoning: str
    image_url: MediaUrl | str
    video_url: MediaUrl | str
    input_audio: Mapping[str, Any]
    file: FileContent
    filename: str


Content: TypeAlias = str | Sequence[ContentPart]


class FunctionCall(TypedDict):
    name: str
    # An object, or its JSON text.
    arguments: NotRequired[str | Mapping[str, Any]]


class MessageToolCall(TypedDict):
    """A tool call that the assistant made in an earlier turn."""

    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class Message(TypedDict, total=False):
    role: Required[Role]
    # Only the assistant's may be missing.
    content: Content | None
    name: str
    refusal: str
    tool_calls: Sequence[MessageToolCall]
    # The tool call that a tool's message answers.
    tool_call_id: str
    # Three names for the assistant's reasoning.
    reasoning_content: str
    reasoning: str
    thinking: str


def parts_of(message: Message) -> Sequence[ContentPart]:
    """Return the parts of a message's content, or none if it is plain text."""
    content = message.get("content")
    if content is None or isinstance(content, str):
        return ()
    return content
