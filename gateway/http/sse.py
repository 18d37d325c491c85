"""Server-sent events."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import orjson
from starlette.types import Send

from gateway.http.responses import as_request_error, error_object
from gateway.serving.call import Call

DONE = b"data: [DONE]\n\n"
PING = b": ping\n\n"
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


async def send_events(send: Send, events: AsyncIterator[bytes], ping_seconds: float) -> None:
    last_sent = time.monotonic()

    async def write(body: bytes) -> None:
        nonlocal last_sent
        last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": True})

    async def ping_when_idle() -> None:
        while ping_seconds:
            if (wait := last_sent + ping_seconds - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            else:
                await write(PING)

    await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
    pinger = asyncio.create_task(ping_when_idle())
    try:
        async for body in events:
            await write(body)
    finally:
        pinger.cancel()
    await send({"type": "http.response.body", "body": b""})
