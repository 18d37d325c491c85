"""Parses a JSON body, and bounds its values, its depth and its text."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from typing import Any

import orjson

from backends.contract.errors import RequestError
from gateway.config.schema import Limits

# Counting holds the GIL, so it goes piece by piece.
_PIECE_BYTES = 256 << 10


def count_values(body: bytes, limits: Limits) -> int:
    """Before any of them is built. An empty list or object counts twice."""
    count, in_string, escaped = 1, False, False
    for start in range(0, len(body), _PIECE_BYTES):
        piece = body[start + escaped : start + _PIECE_BYTES].replace(b"\\\\", b"")
        escaped = piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        structure = b"".join(parts[in_string::2])
        in_string ^= len(parts) % 2 == 0
        count += sum(map(structure.count, (b",", b"[", b"{")))
        if count > limits.json_values:
            limit = f"{limits.json_values} values (limits.json_values)"
            raise RequestError(f"the JSON has more than the limit of {limit}")
    return count


def parse_object(body: bytes, limits: Limits) -> dict[str, Any]:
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
    document: dict[str, Any], media: Iterable[str], limits: Limits, key: str = "text_bytes"
) -> int:
    """The bytes of all strings and keys, short of the `media` among them, which have limits of
    their own. Also checks the depth."""
    most = getattr(limits, key)
    level: list[Any] = [document]
    size = -sum(map(byte_length, media))
    for _ in range(limits.json_depth):
        values = [each for node in level for each in node]
        values += [each for node in level if isinstance(node, dict) for each in node.values()]
        size += sum(byte_length(value) for value in values if isinstance(value, str))
        if size > most:
            message = f"the request's text exceeds the limit of {most} bytes (limits.{key})"
            raise RequestError(message)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return size
    raise _too_deep(limits)


def byte_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _too_deep(limits: Limits) -> RequestError:
    limit = f"{limits.json_depth} levels (limits.json_depth)"
    return RequestError(f"the JSON is nested deeper than the limit of {limit}")
