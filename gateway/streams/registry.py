"""Holds resumable streams for as long as the settings say."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator

import anyio
from starlette.requests import Request

from backends.contract.errors import CancelledRequestError, OverloadedError, RequestError
from gateway.config.schema import ServerOptions
from gateway.dialects.dialect import Dialect
from gateway.streams.store import StreamStore
from gateway.streams.stream import Stream


class StreamRegistry:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self.streams: dict[tuple[str, str], Stream] = {}
        # The streams that no generation feeds, oldest first.
        self._resting: dict[Stream, None] = {}
        self.size = 0
        self.store = StreamStore(options.session_db) if options.session_db else None
        for stream in self.store.load() if self.store else ():
            self._hold(stream)
            self.rest(stream)

    @staticmethod
    def of(request: Request) -> StreamRegistry:
        registry: StreamRegistry = request.app.state.streams
        return registry

    def add(self, stream: Stream) -> None:
        self._hold(stream)
        self._make_room()
        if self.size > self._options.session_total_bytes:
            self.remove(stream)
            limit = self._options.session_total_bytes
            raise OverloadedError(f"live resumable streams fill their limit of {limit} bytes")

    async def save_origin(self, stream: Stream) -> None:
        if self.store:
            await asyncio.wrap_future(self.store.begin(stream))

    def append(self, stream: Stream, event: bytes) -> None:
        self._update(stream, event, finished=False)

    def finish(self, stream: Stream, dialect: Dialect, error: RequestError | None = None) -> None:
        if error:
            self.append(stream, dialect.error_event(error))
        self._update(stream, dialect.framing.end, finished=True)

    def _update(self, stream: Stream, event: bytes, *, finished: bool) -> None:
        stream.finished, stream.updated_at = finished, time.time()
        if event:
            stream.events.append(event)
        if self.store:
            self.store.update(stream, with_last_event=bool(event))
        self._grow(stream, len(event))
        if stream not in self._resting:
            self._make_room()
        stream.wake_readers()

    def activate(self, stream: Stream) -> None:
        """A generation now feeds the stream."""
        self._resting.pop(stream, None)
        self._watch_readers(stream)

    def rest(self, stream: Stream) -> None:
        """No generation feeds the stream: keep it for a while."""
        stream.call = stream.task = None
        self._resting[stream] = None
        left = stream.updated_at + self._options.session_keep_seconds - time.time()
        self._schedule(stream, max(left, 0), lambda: self.remove(stream))
        self._make_room()
        stream.wake_readers()

    def remove(self, stream: Stream) -> None:
        del self.streams[stream.key]
        self._resting.pop(stream, None)
        self.size -= stream.size
        self._schedule(stream, 0, None)
        if self.store:
            self.store.delete(stream)

    @contextlib.contextmanager
    def reading(self, stream: Stream) -> Iterator[None]:
        stream.readers += 1
        self._watch_readers(stream)
        try:
            yield
        finally:
            stream.readers -= 1
            self._watch_readers(stream)

    async def close(self) -> None:
        if self.store:
            await anyio.to_thread.run_sync(self.store.close)

    def _hold(self, stream: Stream) -> None:
        self.streams[stream.key] = stream
        self._grow(stream, len(stream.origin.body) + sum(map(len, stream.events)))

    def _grow(self, stream: Stream, size: int) -> None:
        stream.size += size
        self.size += size

    def _make_room(self) -> None:
        while self._resting and self.size > self._options.session_total_bytes:
            self.remove(next(iter(self._resting)))

    def _watch_readers(self, stream: Stream) -> None:
        if (call := stream.call) is None:
            return
        seconds = self._options.session_idle_seconds
        error = CancelledRequestError(f"nobody read the stream for {seconds:g} s", code="abandoned")
        self._schedule(stream, seconds, None if stream.readers else lambda: call.interrupt(error))

    def _schedule(self, stream: Stream, seconds: float, action: Callable[[], None] | None) -> None:
        if stream.timer:
            stream.timer.cancel()
        stream.timer = asyncio.get_running_loop().call_later(seconds, action) if action else None
