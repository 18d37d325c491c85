"""Finds the files in a conversation, in each shape that clients send them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from backends.chat.messages.parts import KIND_OF_PART, source_of
from backends.contract.messages import ContentPart, Message, parts_of

FILE_PARTS = ("file", "input_file")
# Where a file has its data or its URL, in the part or in the object that its type names.
SOURCE_KEYS = ("file_data", "data", "url", "file_url")
FILE_KEYS = (*FILE_PARTS, *SOURCE_KEYS, "filename", "file_id", "detail")
# Other turns may use the template's tags, which a file's text must not.
_ROLES_WITH_FILES = ("user", "tool")
# "%PDF-" in base64, bare or in a data URL.
_INLINE_PDF = re.compile(r"(data:[^,]{0,200},)?JVBERi[0-3]")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class AttachedFile:
    # Such as "file report.pdf", for the model and for errors.
    description: str
    # A URL or bare base64. It is empty if the part only names an upload.
    source: str = field(repr=False)
    # For the pages that become pictures.
    detail: str


def is_file(part: ContentPart) -> bool:
    """Tell whether a part is a file, or a PDF in an image's place: Ollama's API has no other."""
    part_type = part.get("type")
    if not isinstance(part_type, str):
        return False
    if KIND_OF_PART.get(part_type) == "image":
        return _INLINE_PDF.match(source_of(part) or "") is not None
    return part_type in FILE_PARTS


def has_files(messages: Sequence[Message]) -> bool:
    """Tell whether there is a file in a turn whose files are read."""
    turns = (message for message in messages if message["role"] in _ROLES_WITH_FILES)
    return any(is_file(part) for message in turns for part in parts_of(message))


def file_of(part: Mapping[str, Any]) -> AttachedFile:
    """Read a part for which `is_file` holds."""
    holder = part.get(part["type"])
    holders = [holder, part] if isinstance(holder, Mapping) else [part]

    def first_string(*keys: str) -> str:
        values = (each.get(key) for each in holders for key in keys)
        return next((value for value in values if value and isinstance(value, str)), "")

    source = first_string(*SOURCE_KEYS) if part["type"] in FILE_PARTS else source_of(part)
    name = first_string("filename", "file_id")[:_LONGEST_NAME]
    description = f"file {name}" if name else "file"
    return AttachedFile(description, source or "", first_string("detail") or "auto")
