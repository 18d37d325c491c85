"""Server-sent events."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import orjson
from starlette.types import Send

from gateway.call import Call
from gateway.responses import as_request_error, error_object

DONE = b"data: [DONE]\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def event(payload: Any) -> bytes:
    return b"data: " + orjson.dumps(payload) + b"\n\n"


async def as_events(call: Call, chunks: AsyncGenerator[Any]) -> AsyncGenerator[bytes]:
    """The status line has long gone out when a stream fails, so the error becomes an event."""
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield event(chunk)
    except Exception as failure:
        error = as_request_error(failure)
        call.failure = error.code or error.kind
        yield event(error_object(error))
    yield DONE


async def send_events(send: Send, events: AsyncIterator[bytes]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
    async for body in events:
        await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
