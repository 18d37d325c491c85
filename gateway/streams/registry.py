"""Holds resumable streams for as long as the settings say."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import anyio
from starlette.requests import Request

from backends.contract.errors import CancelledRequestError, OverloadedError
from gateway.config.schema import ServerOptions
from gateway.dialects.dialect import Dialect
from gateway.streams.store import StreamStore
from gateway.streams.stream import Stream

# What a stream takes beside its body and its events.
_OVERHEAD_BYTES = 2048


def _size(stream: Stream) -> int:
    generated = sum(map(len, stream.events)) + len(stream.tokens) * stream.tokens.itemsize
    return _OVERHEAD_BYTES + len(stream.origin.body) + generated


class StreamRegistry:
    """A key's streams make way only for its own. If keys are `shared`, none holds more than is
    free, so there is always room for another one."""

    def __init__(self, options: ServerOptions, *, shared: bool = False) -> None:
        self._options, self.shared = options, shared
        self.streams: dict[tuple[str, str], Stream] = {}
        # Each owner's streams that no generation feeds, oldest first.
        self._resting: defaultdict[str, dict[Stream, None]] = defaultdict(dict)
        self._of_reply: dict[tuple[str, str], Stream] = {}
        self._size_of: Counter[str] = Counter()
        self.size = 0
        self.store = StreamStore(options.session_db) if options.session_db else None
        for stream in self.store.load() if self.store else ():
            self._hold(stream)
            self.rest(stream)

    @staticmethod
    def of(request: Request) -> StreamRegistry:
        registry: StreamRegistry = request.app.state.streams
        return registry

    def named(self, owner: str, name: str) -> set[Stream]:
        """By a session id or a completion id."""
        return {
            each[owner, name] for each in (self.streams, self._of_reply) if (owner, name) in each
        }

    def supersede(self, stream: Stream) -> asyncio.Task[None] | None:
        """Frees the stream's id for a newer one. Returns its task, if that is now stopping."""
        if stream.call is None:
            self.remove(stream)
            return None
        self._forget_id(stream)
        stream.is_superseded = True
        stream.call.handles = stream.origin.reply_id, stream.id
        self._watch_readers(stream)
        return stream.task if stream.call.interruption else None

    def erase_reply(self, owner: str, reply_id: str) -> None:
        """Forgets the stream of a reply that its client has deleted."""
        stream = self._of_reply.get((owner, reply_id))
        if stream and not stream.is_superseded:
            self.supersede(stream)
        if self.store:
            self.store.scrub()

    def add(self, stream: Stream) -> None:
        self._hold(stream)
        if not self._make_room(stream.owner):
            self.remove(stream)
            raise self._full()

    async def save_origin(self, stream: Stream) -> None:
        if self.store and not stream.is_superseded:
            self.store.save_origin(stream)
            await asyncio.wrap_future(self.store.flush())

    def append(self, stream: Stream, event: bytes, tokens: Sequence[int] = ()) -> None:
        """Raises once the owner's live streams have outgrown their room."""
        self._update(stream, event, tokens, finished=False)
        if not self._make_room(stream.owner):
            raise self._full()

    def finish(self, stream: Stream, dialect: Dialect, error_event: bytes = b"") -> None:
        if error_event:
            stream.has_failed = True
            self._update(stream, error_event, finished=False)
        self._update(stream, dialect.framing.end, finished=True)

    def _update(
        self, stream: Stream, event: bytes, tokens: Sequence[int] = (), *, finished: bool
    ) -> None:
        stream.finished, stream.updated_at = finished, time.time()
        if event:
            stream.events.append(event)
            stream.tokens.extend(tokens)
        if self.store and not stream.is_superseded:
            self.store.update(stream, tokens, with_last_event=bool(event))
        self._grow(stream, len(event) + len(tokens) * stream.tokens.itemsize)
        stream.wake_readers()

    def activate(self, stream: Stream) -> None:
        """A generation now feeds the stream."""
        self._resting[stream.owner].pop(stream, None)
        stream.was_read = False
        self._watch_readers(stream)

    def rest(self, stream: Stream) -> None:
        """No generation feeds the stream: keep it for a while."""
        stream.call = stream.task = stream.ping_event = None
        stream.wake_readers()
        if stream.is_superseded:
            self.remove(stream)
            return
        self._resting[stream.owner][stream] = None
        left = stream.updated_at + self._options.session_keep_seconds - time.time()
        self._schedule(stream, max(left, 0), lambda: self.remove(stream))

    def remove(self, stream: Stream) -> None:
        if not stream.is_superseded:
            self._forget_id(stream)
        self._of_reply.pop((stream.owner, stream.origin.reply_id), None)
        self._resting[stream.owner].pop(stream, None)
        self._grow(stream, -stream.size)
        self._schedule(stream, 0, None)

    def _forget_id(self, stream: Stream) -> None:
        del self.streams[stream.key]
        if self.store:
            self.store.delete(stream)

    @contextlib.contextmanager
    def reading(self, stream: Stream) -> Iterator[None]:
        stream.readers += 1
        stream.was_read = True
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
        self.streams[stream.key] = self._of_reply[stream.owner, stream.origin.reply_id] = stream
        self._grow(stream, _size(stream))

    def _grow(self, stream: Stream, size: int) -> None:
        stream.size += size
        self._size_of[stream.owner] += size
        self.size += size

    def _make_room(self, owner: str) -> bool:
        def fits() -> bool:
            free = self._options.session_total_bytes - self.size
            return free >= (self._size_of[owner] if self.shared else 0)

        # Where there is one owner, streams of others are left from an earlier set of keys.
        for resting in [self._resting[owner]] if self.shared else self._resting.values():
            while resting and not fits():
                self.remove(next(iter(resting)))
        return fits()

    def _full(self) -> OverloadedError:
        whose = "this key's share of " if self.shared else ""
        limit = self._options.session_total_bytes
        message = f"live resumable streams fill {whose}their limit of {limit} bytes"
        return OverloadedError(f"{message} (session_total_bytes)")

    def _watch_readers(self, stream: Stream) -> None:
        if (call := stream.call) is None:
            return
        if stream.is_superseded and stream.was_read and not stream.readers:
            message = "nobody read the stream, and its session id has started another"
            call.interrupt(CancelledRequestError(message, code="abandoned"))
            return
        seconds = self._options.session_idle_seconds
        error = CancelledRequestError(f"nobody read the stream for {seconds:g} s", code="abandoned")
        self._schedule(stream, seconds, None if stream.readers else lambda: call.interrupt(error))

    def _schedule(self, stream: Stream, seconds: float, action: Callable[[], None] | None) -> None:
        if stream.timer:
            stream.timer.cancel()
        stream.timer = asyncio.get_running_loop().call_later(seconds, action) if action else None
