"""How the events of a stream are written, and sending them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import orjson
from starlette.types import Send

_TURN_SECONDS = 0.005


class Framing(Protocol):
    """How an API writes the events of a stream."""

    @property
    def media_type(self) -> str: ...

    @property
    def end(self) -> bytes:
        """The bytes after the last event, if any."""

    @property
    def ping(self) -> bytes:
        """Bytes that keep an idle connection open and mean nothing, if there are any."""

    def event(self, payload: Any) -> bytes:
        """Return the bytes of an event that carries this JSON value."""

    def payload(self, event: bytes) -> Any:
        """Return the JSON value that an event carries."""

    def with_id(self, event: bytes, event_id: str) -> bytes:
        """Return the event with the id that a client resumes after."""


@dataclass(frozen=True)
class ServerSentEvents:
    end: bytes = b""
    media_type: str = "text/event-stream"
    ping: bytes = b": ping\n\n"

    def event(self, payload: Any) -> bytes:
        return b"data: " + orjson.dumps(payload) + b"\n\n"

    def payload(self, event: bytes) -> Any:
        return orjson.loads(event.removeprefix(b"data: "))

    def with_id(self, event: bytes, event_id: str) -> bytes:
        return f"id: {event_id}\n".encode() + event


@dataclass(frozen=True)
class NamedEvents(ServerSentEvents):
    """Server-sent events that are named by their payload's `type`."""

    def event(self, payload: Any) -> bytes:
        return f"event: {payload['type']}\n".encode() + super().event(payload)

    def payload(self, event: bytes) -> Any:
        return super().payload(event.partition(b"\n")[2])


class JsonLines:
    media_type = "application/x-ndjson"
    end = b""
    ping = b""

    def event(self, payload: Any) -> bytes:
        return orjson.dumps(payload) + b"\n"

    def payload(self, event: bytes) -> Any:
        return orjson.loads(event)

    def with_id(self, event: bytes, event_id: str) -> bytes:
        # Without parsing, which would round a large integer in a tool call's arguments.
        return event.removesuffix(b"}\n") + b',"id":' + orjson.dumps(event_id) + b"}\n"


@asynccontextmanager
async def event_stream(
    send: Send,
    framing: Framing,
    ping_seconds: float,
    ping_event: Callable[[], Any] = lambda: None,
) -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """Start a streamed response, and give the function that sends an event.

    An idle stream gets the payload of `ping_event` or, if that is None, the framing's own ping.
    """
    headers = [
        (b"content-type", f"{framing.media_type}; charset=utf-8".encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    last_sent_at = time.monotonic()
    turn_ends_at = 0.0

    async def send_event(event: bytes) -> None:
        nonlocal last_sent_at, turn_ends_at
        last_sent_at = time.monotonic()
        await send({"type": "http.response.body", "body": event, "more_body": True})
        # Neither a backlog of events nor writing them ever waits, so others would get no turn.
        if time.monotonic() > turn_ends_at:
            await asyncio.sleep(0)
            turn_ends_at = time.monotonic() + _TURN_SECONDS

    async def ping_when_idle() -> None:
        while ping_seconds:
            seconds_to_ping = last_sent_at + ping_seconds - time.monotonic()
            if seconds_to_ping > 0:
                await asyncio.sleep(seconds_to_ping)
                continue
            payload = ping_event()
            await send_event(framing.ping if payload is None else framing.event(payload))

    pinger = asyncio.create_task(ping_when_idle())
    try:
        yield send_event
    finally:
        pinger.cancel()
    await send({"type": "http.response.body", "body": b""})
