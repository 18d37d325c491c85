"""Lets a burst of requests in a few at a time, so that health checks and streams get their turn.

Left alone, the event loop starts every request that has arrived before it finishes any of them.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, cast

PASSES_PER_ITERATION = 8
# libuv accepts one connection on each socket in a loop iteration, so we listen on many copies.
ACCEPTS_PER_ITERATION = 64
_PROBES = (b"GET /health", b"HEAD /health")
_MOST_HELD_BYTES = 64 << 10


class Turnstile:
    """A line of connections, of which a few proceed in each iteration of the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._line: deque[Callable[[], None]] = deque()
        self._passes = self._accepts = 0
        self._turn_ends: asyncio.Handle | None = None

    def before(self, protocol: type[asyncio.Protocol]) -> type[asyncio.Protocol]:
        """Return a stand-in for the protocol class, whose connections come through here."""

        def connection(**arguments: Any) -> _Connection:
            self._accepts += 1
            return _Connection(self, partial(protocol, **arguments))

        return cast("type[asyncio.Protocol]", connection)

    def enter(self, proceed: Callable[[], None], *, first: bool = False) -> None:
        """Call `proceed` now if this turn of the loop has room, else in a later one, in order."""
        if self._turn_ends is None:
            self._turn_ends = self._loop.call_soon(self._next_turn)
        if not self._line and self._passes < PASSES_PER_ITERATION:
            self._passes += 1
            proceed()
        elif first:
            self._line.appendleft(proceed)
        else:
            self._line.append(proceed)

    async def emptied(self) -> None:
        """Wait for those who are in line now."""
        reached = asyncio.Event()
        self.enter(reached.set)
        await reached.wait()

    def _next_turn(self) -> None:
        # A probe cannot be told from the rest until it is accepted, so a backlog goes first.
        room = 1 if self._accepts >= ACCEPTS_PER_ITERATION else PASSES_PER_ITERATION
        self._passes = min(room, len(self._line))
        self._accepts = 0
        self._turn_ends = self._loop.call_soon(self._next_turn) if self._line else None
        for _ in range(self._passes):
            self._line.popleft()()


class _Connection(asyncio.Protocol):
    """A connection that only buffers until its turn. Even its HTTP protocol is made only then."""

    __slots__ = ("_held", "_http", "_in_line", "_make_http", "_transport", "_turnstile")

    def __init__(self, turnstile: Turnstile, make_http: Callable[[], asyncio.Protocol]) -> None:
        self._turnstile = turnstile
        self._make_http = make_http
        self._http: asyncio.Protocol | None = None
        self._held = b""
        self._in_line = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._join_line()

    def data_received(self, data: bytes) -> None:
        self._held += data
        if len(self._held) > _MOST_HELD_BYTES:
            self._transport.pause_reading()
        if self._held.startswith(_PROBES):
            self._proceed()
        elif not self._in_line:
            self._join_line()

    def eof_received(self) -> bool:
        # Clients leave in bursts too. They go first, because that frees their places.
        self._turnstile.enter(self._transport.close, first=True)
        return True

    def _join_line(self) -> None:
        self._in_line = True
        self._turnstile.enter(self._leave_line)

    def _leave_line(self) -> None:
        self._in_line = False
        self._proceed()

    def _proceed(self) -> None:
        data = self._held
        self._held = b""
        if self._transport.is_closing():
            return
        if len(data) > _MOST_HELD_BYTES:
            self._transport.resume_reading()
        if self._http is None:
            self._http = self._make_http()
            self._http.connection_made(self._transport)
        if data:
            self._http.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._http:
            self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        if self._http:
            self._http.resume_writing()
