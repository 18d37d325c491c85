"""Finds the images, videos and files in a body that has not been validated yet.

They have limits of their own, and so do not count as text.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AttachmentField:
    """A place where an API puts attachments. Paths have dots between keys."""

    # It leads through lists as well as objects, such as "messages.content".
    path: str
    # For each `type` of the objects there, the paths at which one may have its data. Only the
    # first string counts. Without this, `path` itself leads to the strings.
    data_by_type: Mapping[str, Sequence[str]] | None = None


def find_attachments(document: Any, fields: Sequence[AttachmentField]) -> Iterator[str]:
    """Yield the URL or the data of each attachment."""
    for field in fields:
        for value in _values_at(document, field.path):
            data = value if field.data_by_type is None else _data_of(value, field.data_by_type)
            if isinstance(data, str):
                yield data


def _values_at(document: Any, path: str) -> list[Any]:
    values = [document]
    for key in path.split("."):
        children = [value.get(key) for value in values if isinstance(value, dict)]
        values = []
        for child in children:
            values += child if isinstance(child, list) else [child]
    return values


def _data_of(part: Any, data_by_type: Mapping[str, Sequence[str]]) -> str | None:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        return None
    for path in data_by_type.get(part["type"], ()):
        value: Any = part
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value and isinstance(value, str):
            return value
    return None
