"""Loads one model at a time, and has others make way when it needs their memory."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from backends.contract.backend import Backend
from backends.contract.errors import StartupError
from backends.runtime.ledger import displacing

log = logging.getLogger("tidemill.model")

T = TypeVar("T")


class Guest(Protocol):
    """A loaded model that may be asked to leave."""

    @property
    def name(self) -> str: ...

    @property
    def idle_since(self) -> float:
        """Infinite while it is in use."""

    async def vacate(self) -> None: ...


class Loader:
    def __init__(self, patience_seconds: float) -> None:
        self.guests: set[Guest] = set()
        self._patience_seconds, self._turn = patience_seconds, asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    async def load(self, name: str, backend: Backend) -> None:
        async with self._turn:
            log.info("Loading %s", name)
            # So that it sizes itself from memory that has been given back.
            await self.settled()
            await on_a_daemon(partial(self._load, backend, asyncio.get_running_loop()))

    def unload(self, backend: Backend) -> None:
        self._closing.add(task := asyncio.create_task(_close(backend)))
        task.add_done_callback(self._closing.discard)

    async def settled(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    def _load(self, backend: Backend, loop: asyncio.AbstractEventLoop) -> None:
        with displacing(lambda: asyncio.run_coroutine_threadsafe(self._displace(), loop).result()):
            backend.load()

    async def _displace(self) -> bool:
        if not self._closing:
            if not (guest := min(self.guests, key=lambda each: each.idle_since, default=None)):
                return False
            try:
                await asyncio.wait_for(guest.vacate(), self._patience_seconds)
            except TimeoutError:
                busy = f"{guest.name}, which has been busy for {self._patience_seconds:g} s"
                raise StartupError(
                    f"it needs the memory of {busy} (limits.unload_seconds)"
                ) from None
        await self.settled()
        return True


async def _close(backend: Backend) -> None:
    try:
        await backend.close()
    except Exception:
        log.exception("A backend failed to close")


async def on_a_daemon(work: Callable[[], T]) -> T:
    """Unlike a pool's thread, it does not keep Ctrl-C waiting for a download."""
    result = concurrent.futures.Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
