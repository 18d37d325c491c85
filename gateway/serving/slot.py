"""One configured backend, and its life cycle."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from functools import partial

from backends.contract.errors import StartupError, UnavailableError, one_line
from gateway.config.schema import BackendEntry
from gateway.serving.breaker import Breaker
from scheduler.stats import Stats

log = logging.getLogger("tidemill.model")


class Slot:
    """One configured backend."""

    def __init__(self, index: int, entry: BackendEntry) -> None:
        self.index, self.names, self.lazy = index, entry.names, entry.serving.lazy
        self.kind = entry.serving.kind.lower()
        self._new_backend = partial(entry.backend_class, entry.options)
        self.backend = self._new_backend()
        self.label = entry.serving.name or f"{self.kind}-{index}"
        # Counted by the gateway; stands in for the scheduler's counts where a backend has none.
        self.observed = Stats()
        self.breaker = Breaker(entry.serving.breaker_failures, entry.serving.breaker_seconds)
        self.loaded = False
        self.load_error: str | None = None
        self._loading: asyncio.Future[None] | None = None
        # Empty until it has been loaded once.
        self.tasks: tuple[str, ...] = ()
        # A lazy backend may be unloaded after so long without a request.
        self._keep_seconds = math.inf
        self._expiry: asyncio.TimerHandle | None = None
        self._unloading: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def problem(self) -> str | None:
        return self.backend.problem() if self.loaded else self.load_error

    @property
    def status(self) -> str:
        if self.problem:
            return "failed"
        return "ready" if self.loaded else "loading" if self._loading or not self.lazy else "idle"

    @property
    def can_serve(self) -> bool:
        return self.status == "ready" or (self.lazy and not self.problem)

    @property
    def expires_at(self) -> float | None:
        if self._expiry is None:
            return None
        return time.time() + self._expiry.when() - asyncio.get_running_loop().time()

    def may_do(self, task: str) -> bool:
        return not self.tasks or task in self.tasks

    @contextlib.contextmanager
    def occupied(self, sequences: int) -> Iterator[None]:
        self.observed.running += sequences
        self._time_idleness()
        try:
            yield
        finally:
            self.observed.running -= sequences
            self._time_idleness()

    def keep_for(self, seconds: float) -> None:
        """For a lazy backend, until it is unloaded."""
        self._keep_seconds = seconds
        self._time_idleness()

    async def close(self) -> None:
        self.keep_for(math.inf)
        if self._unloading:
            await self._unloading
        if self.loaded:
            await self.backend.close()

    def _time_idleness(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
        if self.loaded and not self.observed.running and math.isfinite(self._keep_seconds):
            self._expiry = asyncio.get_running_loop().call_later(self._keep_seconds, self._unload)

    def _unload(self) -> None:
        log.info("Unloading %s", self.name)
        self._unloading = asyncio.create_task(self.backend.close())
        self.backend, self.loaded, self._loading = self._new_backend(), False, None
        self.keep_for(math.inf)

    async def load(self) -> None:
        """Load once, however many callers wait. Afterwards see `loaded` and `load_error`."""
        if self._unloading:
            # So that the new copy sizes itself from memory that has been given back.
            await asyncio.wait([self._unloading])
        if self._loading is None:
            self._loading = asyncio.get_running_loop().create_future()
            # A daemon, so that Ctrl-C need not wait for a download.
            threading.Thread(target=self._load, args=(self._loading,), daemon=True).start()
        await asyncio.shield(self._loading)

    def _load(self, done: asyncio.Future[None]) -> None:
        try:
            self.backend.load()
            self.tasks, self.loaded = self.backend.info().tasks, True
        except StartupError as error:
            self.load_error = one_line(error)
        except Exception as error:
            log.debug("Loading failed", exc_info=True)
            self.load_error = f"{type(error).__name__}: {one_line(error)}"
        if self.load_error and self.lazy:
            log.error("Cannot load %s: %s", self.name, self.load_error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            done.get_loop().call_soon_threadsafe(done.set_result, None)

    async def require_ready(self) -> None:
        if self.lazy and not self.loaded:
            await self.load()
        if self.status != "ready":
            cause = self.problem or "it is still loading"
            raise UnavailableError(f"the model {self.name!r} cannot serve: {cause}")
