"""One configured backend, and its life cycle."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Iterator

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
        self.backend = entry.backend_class(entry.options)
        self.label = entry.serving.name or f"{self.kind}-{index}"
        # Counted by the gateway; stands in for the scheduler's counts where a backend has none.
        self.observed = Stats()
        self.breaker = Breaker(entry.serving.breaker_failures, entry.serving.breaker_seconds)
        self.loaded = False
        self.load_error: str | None = None
        self._loading: asyncio.Future[None] | None = None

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

    @contextlib.contextmanager
    def occupied(self, sequences: int) -> Iterator[None]:
        self.observed.running += sequences
        try:
            yield
        finally:
            self.observed.running -= sequences

    async def load(self) -> None:
        """Load once, however many callers wait. Afterwards see `loaded` and `load_error`."""
        if self._loading is None:
            self._loading = asyncio.get_running_loop().create_future()
            # A daemon, so that Ctrl-C need not wait for a download.
            threading.Thread(target=self._load, args=(self._loading,), daemon=True).start()
        await asyncio.shield(self._loading)

    def _load(self, done: asyncio.Future[None]) -> None:
        try:
            self.backend.load()
            self.loaded = True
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
