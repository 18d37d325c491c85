"""One configured backend, and its life cycle."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import replace
from functools import partial
from weakref import WeakSet

from backends.contract.backend import Backend, BackendInfo
from backends.contract.errors import StartupError, UnavailableError, one_line
from backends.contract.memory import MemoryPlan
from gateway.config.schema import BackendEntry
from gateway.serving.breaker import Breaker
from gateway.serving.engine_share import EngineShare
from gateway.serving.loader import Loader, run_on_daemon_thread
from scheduler.stats import Stats

log = logging.getLogger("tidemill.model")


class ReplacedError(UnavailableError):
    """A reload has replaced the entry, and its successor is the one to ask."""


class ModelEntry:
    """Holds one configured backend: loads it, counts its users, and unloads it.

    A user is any object that stands for someone who needs the model, mostly a `RequestState`.
    """

    def __init__(self, index: int, config: BackendEntry, loader: Loader) -> None:
        self.index = index
        self.config = config
        self.names = config.names
        self.lazy = config.serving.is_lazy
        self.kind = config.serving.kind.lower()
        self.label = config.serving.name or f"{self.kind}-{index}"
        self.breaker = Breaker(config.serving.breaker_failures, config.serving.breaker_seconds)
        # Counted by the gateway; stands in for the scheduler's counts where a backend has none.
        self.observed = Stats()
        self._stats_of_earlier_loads: Stats | None = None
        self._engine_share = EngineShare()

        self.backend = self._new_backend()
        self.loaded = False
        self.load_error: str | None = None
        self.plan = MemoryPlan()
        self._last_info = config.known
        self._loader = loader
        self._loading: asyncio.Task[None] | None = None

        self.awaiting_load = 0
        self.idle_since = 0.0
        self._users: Counter[object] = Counter()
        self._unused = asyncio.Event()
        self._unused.set()
        self._takes_newcomers = asyncio.Event()
        self._takes_newcomers.set()
        self._keep_seconds = config.serving.keep_seconds
        self._expiry: asyncio.TimerHandle | None = None

        # A reload has replaced it.
        self._retired = False
        # It is unloading so that its successor fits.
        self._hands_over = False
        # The successor that shares its weights.
        self._successor: ModelEntry | None = None
        # Its adapters, which run on its engine and so are unloaded with it.
        self.dependants = WeakSet[ModelEntry]()

    @property
    def info(self) -> BackendInfo:
        """What the backend says now, or else said when it was last loaded."""
        return self.backend.info() if self.loaded else self._last_info

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def parent_name(self) -> str | None:
        """The name of the base, if this is an adapter."""
        return None

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model can do, or nothing if that is not known yet."""
        return self._last_info.tasks

    @property
    def problem(self) -> str | None:
        return self.backend.problem() if self.loaded else self.load_error

    @property
    def status(self) -> str:
        if self.problem:
            return "failed"
        if self.loaded:
            return "ready"
        if self.lazy and not self._loading:
            return "idle"
        return "loading"

    @property
    def can_serve(self) -> bool:
        return self.status == "ready" or (self.lazy and not self.problem)

    @property
    def is_worth_trying(self) -> bool:
        return self.can_serve or self._hands_over or (self.lazy and not self.loaded)

    @property
    def takes_newcomers(self) -> bool:
        """Whether new requests start at once. They wait while it makes way for another model."""
        return self._takes_newcomers.is_set()

    @property
    def is_evictable(self) -> bool:
        return self.lazy or self._retired

    @property
    def weights_must_stay(self) -> bool:
        """Whether it shares its weights with a successor that cannot be evicted."""
        successor = self._successor
        if successor is None:
            return False
        return (successor.loaded and not successor.is_evictable) or successor.weights_must_stay

    @property
    def expires_at(self) -> float | None:
        if self._expiry is None:
            return None
        return time.time() + self._expiry.when() - asyncio.get_running_loop().time()

    def may_do(self, task: str) -> bool:
        return not self.tasks or task in self.tasks

    def stats(self) -> Stats:
        """Return the backend's counts. Its totals go on from one load to the next."""
        of_engine = self.backend.stats() if self.loaded else None
        own = self._engine_share.part_of(of_engine) if of_engine else None
        if self._stats_of_earlier_loads:
            return (own or Stats()).after(self._stats_of_earlier_loads)
        if not self.loaded:
            # Its sequences only wait for the load.
            return replace(self.observed, running=0)
        return own or self.observed

    @contextlib.asynccontextmanager
    async def used(self, user: object, sequences: int = 0) -> AsyncIterator[Backend]:
        """Give the backend, loading it if it is lazy, and keep it loaded meanwhile."""
        # A user that holds it already would wait for itself.
        while user not in self._users and not self.takes_newcomers:
            with self._counted_as_waiting():
                await self._takes_newcomers.wait()
        self._count_user(user, 1, sequences)
        try:
            await self._load_on_demand()
            if self._retired and not self.loaded:
                raise ReplacedError(f"the model {self.name!r} has just been replaced; ask again")
            if self.status != "ready":
                cause = self.problem or "it is still loading"
                raise UnavailableError(f"the model {self.name!r} cannot serve: {cause}")
            yield self.backend
        finally:
            self._count_user(user, -1, -sequences)

    async def ensure_loaded(self, user: object) -> None:
        """Load the model if it is lazy, or raise `UnavailableError`."""
        async with self.used(user):
            pass

    def keep_for(self, seconds: float) -> None:
        """Set how long a lazy model stays loaded when idle. This holds until it is unloaded."""
        self._keep_seconds = seconds
        self._restart_expiry()

    async def fetch(self) -> None:
        self.load_error = None
        with self._noting_failure():
            await run_on_daemon_thread(self.backend.fetch)

    async def load(self, outgoing: Collection[ModelEntry] = ()) -> None:
        """Try once to load, however many wait. The outcome is in `loaded` and `load_error`."""
        if self._loading is None:
            self.load_error = None
            self._loading = asyncio.create_task(self._load(outgoing))
        await asyncio.shield(self._loading)

    async def load_now(self, outgoing: Collection[ModelEntry] = ()) -> None:
        """Load it even if it is lazy, or raise `StartupError`."""
        with self._held_by(self):
            await self.load(outgoing)
        if self.load_error:
            raise StartupError(f"cannot serve {self.name}: {self.load_error}")

    async def make_room(self, deferred: MemoryPlan) -> bool:
        """Unload idle models for parts that load late. Return whether those may fit now."""
        return await self._loader.evict_idle(deferred)

    async def files_changed(self) -> bool:
        return self.loaded and await run_on_daemon_thread(self.backend.files_changed)

    async def adopt(self, predecessor: ModelEntry) -> None:
        """Become loaded with the predecessor's weights, if those are what this one would load."""
        with self._noting_failure():
            if await self._share_with(predecessor):
                log.info("%s has new settings, and keeps its weights", self.name)
                predecessor._successor = self
                self._engine_share = predecessor._engine_share.held_again()
                self._note_loaded(predecessor.plan)

    async def vacate(self) -> None:
        """Unload once those who use it are done. Others wait meanwhile, and then load it again."""
        if self._users:
            log.info("Unloading %s once it is idle, since another model needs the room", self.name)
        self._takes_newcomers.clear()
        try:
            await self._unload_when_unused()
        finally:
            self._takes_newcomers.set()

    async def hand_over(self) -> None:
        """Unload for a successor that needs the room. Others wait for `retire` or `stay`."""
        log.info("Requests for %s wait, since its successor does not fit beside it", self.name)
        self._hands_over = True
        self._takes_newcomers.clear()
        await self._unload_when_unused()

    async def stay(self) -> None:
        """Go on serving after a reload that has failed."""
        if not self._hands_over:
            return
        if not (self.loaded or self.lazy):
            await self.load()
            if self.load_error:
                log.error("Cannot load %s again: %s", self.name, self.load_error)
        self._hands_over = False
        self._takes_newcomers.set()

    def retire(self) -> None:
        """Unload as soon as the requests that have found it are done."""
        self._retired = True
        if self._hands_over:
            self._takes_newcomers.set()
        self._restart_expiry()

    def close(self) -> None:
        if self._loading:
            self._loading.cancel()
        self._unload()

    async def _load_on_demand(self) -> None:
        # A loop, because a load may be given up just as this user comes.
        while self.lazy and not (self.loaded or self._hands_over):
            with self._counted_as_waiting():
                await self.load()
            if self.load_error:
                return

    @contextlib.contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        self.awaiting_load += 1
        try:
            yield
        finally:
            self.awaiting_load -= 1

    @contextlib.contextmanager
    def _held_by(self, user: object) -> Iterator[None]:
        """Count a user, so that it stays loaded meanwhile."""
        self._count_user(user, 1, 0)
        try:
            yield
        finally:
            self._count_user(user, -1, 0)

    def _new_backend(self) -> Backend:
        return self.config.backend_class(self.config.options)

    def _count_user(self, user: object, change: int, sequences: int) -> None:
        self.observed.running += sequences
        self._users[user] += change
        if not self._users[user]:
            del self._users[user]
        if self._users:
            self.idle_since = math.inf
            self._unused.clear()
        else:
            self.idle_since = time.monotonic()
            self._unused.set()
        self._restart_expiry()

    def _restart_expiry(self) -> None:
        if self._expiry:
            self._expiry.cancel()
            self._expiry = None
        seconds = 0 if self._retired else self._keep_seconds
        if self.loaded and not self._users and math.isfinite(seconds):
            self._expiry = asyncio.get_running_loop().call_later(seconds, self._unload)

    async def _load(self, outgoing: Collection[ModelEntry]) -> None:
        abandoned = self._unused if self.lazy else asyncio.Event()
        with self._noting_failure():
            plan = await self._loader.load(
                self.name, self.backend, abandoned, outgoing, self._borrow
            )
            if plan is not None:
                self._note_loaded(plan)
        if not self.loaded:
            self.backend = self._new_backend()
        self._loading = None

    async def _borrow(self) -> MemoryPlan | None:
        """Share a loaded model that has the same files under another name, as an alias has."""
        for lender in list(self._loader.residents):
            assert isinstance(lender, ModelEntry)
            # Two backends of one model are meant to be two engines.
            is_another_name = lender.config.serving.model != self.config.serving.model
            may_share = self.config.is_local and is_another_name and not lender.parent_name
            if may_share and await self._share_with(lender):
                log.info("%s shares the weights of %s", self.name, lender.name)
                self._engine_share = EngineShare(lender._engine_share)
                return lender.plan
        return None

    async def _share_with(self, other: ModelEntry) -> bool:
        """Get the backend ready with what another has loaded. Return whether that suits it."""
        if not other.loaded or other.problem:
            return False
        if other.config.backend_class is not self.config.backend_class:
            return False
        with other._held_by(self):
            return await run_on_daemon_thread(partial(self.backend.adopt, other.backend))

    def _note_loaded(self, plan: MemoryPlan) -> None:
        self._last_info = self.backend.info()
        self.plan = plan
        self.loaded = True
        self._loader.residents.add(self)
        self._restart_expiry()

    async def _unload_when_unused(self) -> None:
        while self._users:
            await self._unused.wait()
        self._unload()

    def _unload(self) -> None:
        if not self.loaded:
            return
        for dependant in list(self.dependants):
            dependant._unload()
        log.info("Unloading %s", self.name)
        if of_engine := self.backend.stats():
            self._stats_of_earlier_loads = self.stats()
            self._engine_share.leave(of_engine)
            self._engine_share = EngineShare()
        self._loader.residents.discard(self)
        self._loader.unload(self.backend)
        self.backend = self._new_backend()
        self.loaded = False
        self.keep_for(self.config.serving.keep_seconds)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self.load_error = one_line(error)
        except Exception as error:
            log.debug("Loading failed", exc_info=True)
            self.load_error = f"{type(error).__name__}: {one_line(error)}"
        if self.load_error and self.lazy:
            log.error("Cannot load %s: %s", self.name, self.load_error)
