"""How the events of a stream are written, and sending them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

import orjson
from starlette.types import Send

_TURN_SECONDS = 0.005


class Framing(Protocol):
    @property
    def media_type(self) -> str: ...

    @property
    def end(self) -> bytes:
        """Follows the last event. May be empty."""

    @property
    def ping(self) -> bytes:
        """Keeps an idle connection open, and means nothing. Empty if there is no such thing."""

    def event(self, payload: Any) -> bytes: ...

    def payload(self, event: bytes) -> Any:
        """The inverse of `event`."""

    def with_id(self, event: bytes, event_id: str) -> bytes:
        """With the id that a client resumes after."""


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
    """Each event is named by its payload's `type`."""

    def event(self, payload: Any) -> bytes:
        return f"event: {payload['type']}\n".encode() + super().event(payload)

    def payload(self, event: bytes) -> Any:
        return super().payload(event.partition(b"\n")[2])


class JsonLines:
    media_type, end, ping = "application/x-ndjson", b"", b""

    def event(self, payload: Any) -> bytes:
        return orjson.dumps(payload) + b"\n"

    def payload(self, event: bytes) -> Any:
        return orjson.loads(event)

    def with_id(self, event: bytes, event_id: str) -> bytes:
        # Without parsing, which would round a large integer in a call's arguments.
        return event.removesuffix(b"}\n") + b',"id":' + orjson.dumps(event_id) + b"}\n"


async def send_events(
    send: Send,
    framing: Framing,
    events: AsyncIterator[bytes],
    ping_seconds: float,
    ping_event: Callable[[], Any] = lambda: None,
) -> None:
    """Send the events, and ping between them with `ping_event` or else the framing's own ping."""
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
                event = ping_event()
                await write(framing.ping if event is None else framing.event(event))

    headers = [
        (b"content-type", f"{framing.media_type}; charset=utf-8".encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    pinger, turn_ends = asyncio.create_task(ping_when_idle()), 0.0
    try:
        async for body in events:
            await write(body)
            # Neither a backlog of events nor writing them ever waits, so others get no turn.
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + _TURN_SECONDS
    finally:
        pinger.cancel()
    await send({"type": "http.response.body", "body": b""})
