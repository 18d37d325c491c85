"""Holds resumable streams for as long as the settings say."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import anyio
from starlette.requests import Request

from backends.contract.errors import CancelledRequestError, OverloadedError
from gateway.config.schema import ServerOptions
from gateway.dialects.dialect import Dialect
from gateway.streams.store import StreamStore
from gateway.streams.stream import Stream
from scheduler.shares import Shares

# What a stream takes beside its body and its events.
_OVERHEAD_BYTES = 2048


def _size(stream: Stream) -> int:
    generated = sum(map(len, stream.events)) + len(stream.tokens) * stream.tokens.itemsize
    return _OVERHEAD_BYTES + len(stream.origin.body) + generated


class StreamRegistry:
    """All resumable streams. A client's streams make way only for its own, within its share."""

    def __init__(self, options: ServerOptions, *, is_shared: bool = False) -> None:
        # Whether there are several clients.
        self.is_shared = is_shared
        # By client and session id.
        self.streams: dict[tuple[str, str], Stream] = {}
        self.store = StreamStore(options.session_db) if options.session_db else None
        self._options = options
        self._by_reply_id: dict[tuple[str, str], Stream] = {}
        # Each client's streams that no producer feeds, oldest first.
        self._resting: defaultdict[str, dict[Stream, None]] = defaultdict(dict)
        self._shares = Shares(options.session_total_bytes)
        if self.store:
            for stream in self.store.load():
                self._hold(stream)
                self.rest(stream)

    @property
    def size(self) -> int:
        return self._shares.total

    @staticmethod
    def of(request: Request) -> StreamRegistry:
        registry: StreamRegistry = request.app.state.streams
        return registry

    def named(self, client_id: str, name: str) -> set[Stream]:
        """Return the client's streams that have this session id or completion id."""
        key = (client_id, name)
        return {index[key] for index in (self.streams, self._by_reply_id) if key in index}

    def supersede(self, stream: Stream) -> asyncio.Task[None] | None:
        """Free the stream's id for a newer one. Return its task, if that is now stopping."""
        if stream.producing is None:
            self.remove(stream)
            return None
        self._forget_id(stream)
        stream.is_superseded = True
        stream.producing.cancel_ids = stream.origin.reply_id, stream.id
        self._watch_readers(stream)
        return stream.task if stream.producing.interruption else None

    def erase_reply(self, client_id: str, reply_id: str) -> None:
        """Forget the stream of a reply that its client has deleted."""
        stream = self._by_reply_id.get((client_id, reply_id))
        if stream and not stream.is_superseded:
            self.supersede(stream)
        if self.store:
            self.store.scrub()

    def add(self, stream: Stream) -> None:
        self._hold(stream)
        if not self._make_room(stream.client_id):
            self.remove(stream)
            raise self._full()

    async def save_origin(self, stream: Stream) -> None:
        if self.store and not stream.is_superseded:
            self.store.save_origin(stream)
            await asyncio.wrap_future(self.store.flush())

    def append(self, stream: Stream, event: bytes, tokens: Sequence[int] = ()) -> None:
        """Add an event. Raise if the client's live streams have then outgrown their share."""
        self._update(stream, event, tokens, finished=False)
        if not self._make_room(stream.client_id):
            raise self._full()

    def finish(self, stream: Stream, dialect: Dialect, error_event: bytes = b"") -> None:
        if error_event:
            stream.has_failed = True
            self._update(stream, error_event, finished=False)
        self._update(stream, dialect.framing.end, finished=True)

    def _update(
        self, stream: Stream, event: bytes, tokens: Sequence[int] = (), *, finished: bool
    ) -> None:
        stream.finished = finished
        stream.updated_at = time.time()
        if event:
            stream.events.append(event)
            stream.tokens.extend(tokens)
        if self.store and not stream.is_superseded:
            self.store.update(stream, tokens, with_last_event=bool(event))
        self._grow(stream, len(event) + len(tokens) * stream.tokens.itemsize)
        stream.wake_readers()

    def activate(self, stream: Stream) -> None:
        """Note that a producer now feeds the stream."""
        self._resting[stream.client_id].pop(stream, None)
        stream.was_read = False
        self._watch_readers(stream)

    def rest(self, stream: Stream) -> None:
        """Note that no producer feeds the stream any more, and keep it for a while."""
        stream.producing = None
        stream.task = None
        stream.ping_event = None
        stream.wake_readers()
        if stream.is_superseded:
            self.remove(stream)
            return
        self._resting[stream.client_id][stream] = None
        left = stream.updated_at + self._options.session_keep_seconds - time.time()
        _set_timer(stream, max(left, 0), lambda: self.remove(stream))

    def remove(self, stream: Stream) -> None:
        if not stream.is_superseded:
            self._forget_id(stream)
        self._by_reply_id.pop((stream.client_id, stream.origin.reply_id), None)
        self._resting[stream.client_id].pop(stream, None)
        self._grow(stream, -stream.size)
        _cancel_timer(stream)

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
        self.streams[stream.key] = stream
        self._by_reply_id[stream.client_id, stream.origin.reply_id] = stream
        self._grow(stream, _size(stream))

    def _grow(self, stream: Stream, size: int) -> None:
        stream.size += size
        self._shares.add(stream.client_id, size)

    def _make_room(self, client_id: str) -> bool:
        """Remove resting streams until the client is within its share. Return whether it is."""

        def fits() -> bool:
            return self._shares.allows(client_id, 0, is_shared=self.is_shared)

        # Where there is one client, streams of others are left from an earlier set of keys.
        removable = [self._resting[client_id]] if self.is_shared else self._resting.values()
        for resting in removable:
            while resting and not fits():
                oldest = next(iter(resting))
                self.remove(oldest)
        return fits()

    def _full(self) -> OverloadedError:
        whose = "this key's share of " if self.is_shared else ""
        limit = self._options.session_total_bytes
        message = f"live resumable streams fill {whose}their limit of {limit} bytes"
        return OverloadedError(f"{message} (session_total_bytes)")

    def _watch_readers(self, stream: Stream) -> None:
        """Stop the stream's generation once nobody is reading it, now or after a while."""
        producing = stream.producing
        if producing is None:
            return
        if stream.readers:
            _cancel_timer(stream)
        elif stream.is_superseded and stream.was_read:
            message = "nobody read the stream, and its session id has started another"
            producing.interrupt(CancelledRequestError(message, code="abandoned"))
        else:
            seconds = self._options.session_idle_seconds
            message = f"nobody read the stream for {seconds:g} s"
            error = CancelledRequestError(message, code="abandoned")
            _set_timer(stream, seconds, lambda: producing.interrupt(error))


def _set_timer(stream: Stream, seconds: float, action: Callable[[], None]) -> None:
    _cancel_timer(stream)
    stream.timer = asyncio.get_running_loop().call_later(seconds, action)


def _cancel_timer(stream: Stream) -> None:
    if stream.timer:
        stream.timer.cancel()
        stream.timer = None
