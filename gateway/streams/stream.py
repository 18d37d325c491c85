"""One resumable stream: its events so far, and who is reading them."""

from __future__ import annotations

import asyncio
import time
from array import array
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

from backends.contract.errors import RequestError
from gateway.http.framing import Framing
from gateway.serving.request_state import RequestState
from gateway.serving.transcript import Resolution


class NotResumableError(RequestError):
    """A stream that a restart has cut short cannot go on."""

    status = 500
    kind = "server_error"

    def __init__(self, cause: str) -> None:
        message = f"the stream was interrupted and cannot be continued: {cause}"
        super().__init__(message, code="not_resumable")


@dataclass
class Origin:
    """All that is needed to produce the same events again."""

    route: str
    body: bytes
    reply_id: str
    created: int
    # One for each request that the body makes.
    resolutions: list[Resolution]
    # Before version 3 the store had only the fingerprint, and perhaps the weights' digest.
    partial_identity: str | None = None


@dataclass(eq=False)
class Stream:
    """The events of one reply, kept so that a client can read them again."""

    client_id: str
    id: str
    origin: Origin
    events: list[bytes] = field(default_factory=list)
    # The transcripts' tokens, each as three numbers: its request, its choice and its id.
    tokens: array[int] = field(default_factory=lambda: array("i"))
    finished: bool = False
    updated_at: float = field(default_factory=time.time)
    # Ends the stream for today's readers without becoming part of it.
    trailer: bytes | None = None
    # These are set while a producer feeds the stream. The first is its request.
    producing: RequestState | None = None
    # Done once the request is admitted (None) or refused.
    refusal: asyncio.Future[Exception | None] | None = None
    task: asyncio.Task[None] | None = None
    ping_event: Callable[[], Any] | None = None
    backend_name: str | None = None
    readers: int = 0
    # Whether a reader has come since the generation started.
    was_read: bool = False
    # Its id now means a newer stream, so it lives on only for the readers that it has.
    is_superseded: bool = False
    has_failed: bool = False
    timer: asyncio.TimerHandle | None = None
    size: int = 0
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def key(self) -> tuple[str, str]:
        return self.client_id, self.id

    def wake_readers(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self, index: int, framing: Framing) -> AsyncGenerator[bytes]:
        """Yield the events from `index` on, as they come."""
        while True:
            if index < len(self.events):
                yield framing.with_id(self.events[index], f"{self.id}:{index}")
                index += 1
            elif self.finished:
                return
            elif self.trailer:
                yield self.trailer
                return
            else:
                await self._changed.wait()
