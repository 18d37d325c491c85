"""Parses a JSON body, and bounds its values, its depth and its text."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from typing import Any, TypeAlias

import orjson

from backends.contract.errors import RequestError
from backends.contract.json_text import children_of
from gateway.config.schema import Limits

Json: TypeAlias = dict[str, Any]

# Counting holds the GIL, so it goes chunk by chunk.
_CHUNK_BYTES = 256 << 10


def count_values(body: bytes, limits: Limits) -> int:
    """Count a body's JSON values before any is built. An empty list or object counts twice."""
    count = 1
    in_string = False
    is_escaped = False
    for start in range(0, len(body), _CHUNK_BYTES):
        chunk = body[start : start + _CHUNK_BYTES]
        if is_escaped:
            chunk = chunk[1:]
        chunk = chunk.replace(b"\\\\", b"")
        is_escaped = chunk.endswith(b"\\")
        # The parts between quotes lie by turns inside and outside of strings.
        parts = chunk.replace(b'\\"', b"").split(b'"')
        outside = parts[1::2] if in_string else parts[::2]
        quotes = len(parts) - 1
        if quotes % 2:
            in_string = not in_string
        structure = b"".join(outside)
        count += structure.count(b",") + structure.count(b"[") + structure.count(b"{")
        if count > limits.json_values:
            limit = f"{limits.json_values} values (limits.json_values)"
            raise RequestError(f"the JSON has more than the limit of {limit}")
    return count


def parse_object(body: bytes, limits: Limits) -> Json:
    """Parse a body that must be a JSON object."""
    try:
        document = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise _too_deep(limits) from None
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object")
    return document


def measure_text(
    document: Json, attachments: Iterable[str], limits: Limits, key: str = "text_bytes"
) -> int:
    """Return the bytes of all strings and keys, short of the `attachments` among them.

    It refuses more than the limit that `key` names, and a document that is nested too deeply.
    """
    most = getattr(limits, key)
    size = -sum(map(byte_length, attachments))
    level: list[Any] = [document]
    for _ in range(limits.json_depth):
        values = children_of(level)
        size += sum(byte_length(value) for value in values if isinstance(value, str))
        if size > most:
            message = f"the request's text exceeds the limit of {most} bytes (limits.{key})"
            raise RequestError(message)
        level = [value for value in values if isinstance(value, dict | list)]
        if not level:
            return size
    raise _too_deep(limits)


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _too_deep(limits: Limits) -> RequestError:
    limit = f"{limits.json_depth} levels (limits.json_depth)"
    return RequestError(f"the JSON is nested deeper than the limit of {limit}")
