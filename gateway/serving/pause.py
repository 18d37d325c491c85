"""Holds new requests back while a training loop changes the weights."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from backends.contract.errors import UnavailableError
from gateway.serving.request_state import RequestState


class Pause:
    def __init__(self) -> None:
        self.is_on = False
        self._running: set[RequestState] = set()
        # Set and replaced whenever the pause ends or a request does.
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def running(self, state: RequestState) -> AsyncIterator[None]:
        """Wait for the end of any pause, and then count the request as running."""
        while self.is_on:
            async with state.interruptible():
                await self._changed.wait()
        self._running.add(state)
        try:
            yield
        finally:
            self._running.discard(state)
            if self.is_on:
                self._notify()

    def start(self) -> None:
        self.is_on = True

    def abort_running(self) -> None:
        for state in self._running:
            state.interrupt(UnavailableError("the server has been paused", code="paused"))

    async def wait_for_running(self) -> None:
        """Wait until no request runs, or the pause is over."""
        while self._running and self.is_on:
            await self._changed.wait()

    def end(self) -> None:
        self.is_on = False
        self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
