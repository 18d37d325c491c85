"""Carries the engine thread's output to the event loop without crowding out its other work."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from typing import TypeAlias

from backends.contract.errors import RequestError
from backends.contract.output import Delta

Inbox: TypeAlias = asyncio.Queue[Delta | RequestError]
EVENTS_PER_ITERATION = 16
# The engine rests while the loop is this far behind, but not for ever: the loop may have ended.
MOST_BEHIND = 1024
LONGEST_REST_SECONDS = 0.5


class DeltaRelay:
    """Collects a step's deltas, and puts them into their requests' inboxes a few at a time."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._delivering_on: asyncio.AbstractEventLoop | None = None
        self._this_step: list[tuple[Inbox, Delta | RequestError]] = []
        self._backlog: deque[tuple[Inbox, Delta | RequestError]] = deque()
        self._progress = threading.Condition(threading.Lock())

    def post(self, inbox: Inbox, event: Delta | RequestError) -> None:
        self._this_step.append((inbox, event))

    def end_step(self) -> None:
        """Wake the event loop once for a whole step's output. This runs on the engine thread."""
        if not (self._this_step and self.loop):
            return
        self._backlog.extend(self._this_step)
        self._this_step = []
        try:
            self.loop.call_soon_threadsafe(self._start)
        except RuntimeError:  # The loop has closed.
            self._backlog.clear()
        with self._progress:
            self._progress.wait_for(self._keeps_up, LONGEST_REST_SECONDS)

    def _keeps_up(self) -> bool:
        return len(self._backlog) <= MOST_BEHIND

    def _start(self) -> None:
        loop = asyncio.get_running_loop()
        if self._delivering_on is not loop:
            self._deliver(loop)

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        for _ in range(min(EVENTS_PER_ITERATION, len(self._backlog))):
            inbox, event = self._backlog.popleft()
            inbox.put_nowait(event)
        if self._keeps_up():
            with self._progress:
                self._progress.notify()
        self._delivering_on = loop if self._backlog else None
        if self._delivering_on:
            loop.call_soon(self._deliver, loop)
