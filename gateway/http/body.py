"""Reads a request's body within the limits."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Iterable
from typing import Any

import anyio
import orjson
from starlette.requests import Request

from backends.contract.errors import RequestError
from gateway.config.schema import Limits

_MEDIA_KEYS = {
    "url",
    "data",
    "image",
    "image_url",
    "input_image",
    "video",
    "video_url",
    "input_video",
}
_PARSED_ON_THE_LOOP_BELOW = 64 << 10


class BodyTooLargeError(RequestError):
    status = 413


class BodyTooSlowError(RequestError):
    status = 408


async def read_body(request: Request, limits: Limits) -> bytes:
    too_large = BodyTooLargeError(f"the body exceeds the limit of {limits.body_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > limits.body_bytes:
        raise too_large
    chunks, size = [], 0
    try:
        async with asyncio.timeout(limits.body_seconds):
            async for chunk in request.stream():
                size += len(chunk)
                if size > limits.body_bytes:
                    raise too_large
                chunks.append(chunk)
    except TimeoutError:
        message = f"the body did not arrive within the limit of {limits.body_seconds:g} seconds"
        raise BodyTooSlowError(message) from None
    return b"".join(chunks)


async def read_json(request: Request, limits: Limits) -> dict[str, Any]:
    body = await read_body(request, limits)
    if len(body) < _PARSED_ON_THE_LOOP_BELOW:
        return parse_object(body, limits)
    return await anyio.to_thread.run_sync(parse_object, body, limits)


def parse_object(body: bytes, limits: Limits) -> dict[str, Any]:
    try:
        document = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise _too_deep(limits) from None
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise RequestError("the body must be a JSON object")
    _check_size(document, limits)
    return document


def _too_deep(limits: Limits) -> RequestError:
    return RequestError(f"the JSON is nested deeper than the limit of {limits.json_depth} levels")


def _children(node: dict[str, Any] | list[Any]) -> Iterable[Any]:
    """Inline media are strings too, but have limits of their own."""
    if isinstance(node, list):
        return node
    return [v for key, v in node.items() if key not in _MEDIA_KEYS or not isinstance(v, str)]


def _check_size(document: dict[str, Any], limits: Limits) -> None:
    level: list[Any] = [document]
    text_bytes = 0
    for _ in range(limits.json_depth):
        values = [value for node in level for value in _children(node)]
        text_bytes += sum(len(value.encode()) for value in values if isinstance(value, str))
        if text_bytes > limits.text_bytes:
            raise RequestError(f"the request's text exceeds the limit of {limits.text_bytes} bytes")
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return
    raise _too_deep(limits)
