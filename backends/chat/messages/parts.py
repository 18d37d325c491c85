"""Finds the images and videos in a conversation, in each shape that clients send them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.contract.errors import RequestError
from backends.contract.messages import ContentPart, Message, parts_of

KIND_OF_PART = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
    "input_video": "video",
}
# No template takes these. Files become text and pictures before they reach one.
KIND_OF_UNREADABLE_PART = {
    "file": "file",
    "input_file": "file",
    "input_audio": "audio",
    "audio_url": "audio",
}
# Where an image or a video has its source and its detail, at either level.
PART_KEYS = (*KIND_OF_PART, "url", "data", "detail")
_DETAILS = {"image": ("auto", "low", "high"), "video": ("auto", "low")}
# Other servers let these steer preprocessing, or name an upload.
_REFUSED = ("file_id", "fps", "nframes", "num_frames", "max_frames", "min_pixels", "max_pixels")


@dataclass(frozen=True)
class Attachment:
    """An image or a video that a message holds."""

    kind: str
    # A URL, or bare base64.
    source: str = field(repr=False)
    detail: str = "auto"


def refusal(message: str) -> RequestError:
    """Return the error for a problem with a request's messages."""
    return RequestError(message, param="messages")


def media_parts(messages: Sequence[Message], only: str | None = None) -> Iterator[ContentPart]:
    """Yield the parts that are images or videos, or `only` one of those kinds, in order."""
    types = [name for name, kind in KIND_OF_PART.items() if only in (None, kind)]
    for message in messages:
        yield from (part for part in parts_of(message) if part.get("type") in types)


def _holder(part: Mapping[str, Any]) -> Any:
    """Return the string or the object in a media part that holds its source, or None."""
    kind = KIND_OF_PART[part["type"]]
    for key in (part["type"], f"{kind}_url", kind, "url", "data"):
        if part.get(key):
            return part[key]
    return None


def source_of(part: Mapping[str, Any]) -> str | None:
    """Return the one string of a media part that is read as its URL or its data."""
    source = _holder(part)
    if isinstance(source, Mapping):
        source = source.get("url") or source.get("data")
    return source if isinstance(source, str) else None


def attachment_of(part: Mapping[str, Any]) -> Attachment:
    """Read a media part, and refuse the settings that we cannot honour."""
    name = part["type"]
    kind = KIND_OF_PART[part["type"]]
    source = source_of(part)
    given = {key: value for key, value in part.items() if value is not None}
    holder = _holder(part)
    if isinstance(holder, Mapping):
        given |= {key: value for key, value in holder.items() if value is not None}
    for key in _REFUSED:
        if key in given:
            message = f"{key} in a part of the type {name} is not supported by this server"
            raise RequestError(message, param="messages", code="unsupported_parameter")
    if not source:
        raise refusal(f"a part of the type {name} needs a URL or base64 data")
    detail = given.get("detail", "auto")
    if detail not in _DETAILS[kind]:
        choices = ", ".join(_DETAILS[kind])
        raise refusal(f"the {kind}'s detail must be one of {choices}, not {detail!r:.40}")
    return Attachment(kind, source, detail)
