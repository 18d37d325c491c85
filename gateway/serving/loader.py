"""Loads one model at a time, after making room for all that its plan lists."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Protocol, TypeVar

from backends.contract.backend import Backend
from backends.contract.errors import StartupError
from backends.contract.memory import MemoryPlan

log = logging.getLogger("tidemill.model")

T = TypeVar("T")


class Resident(Protocol):
    """A loaded model."""

    @property
    def name(self) -> str: ...

    @property
    def backend(self) -> Backend: ...

    @property
    def plan(self) -> MemoryPlan: ...

    @property
    def idle_since(self) -> float:
        """The time at which its last user left, or infinity while it has one."""

    @property
    def is_evictable(self) -> bool: ...

    @property
    def weights_must_stay(self) -> bool:
        """Whether it shares its weights with a model that cannot be evicted."""

    async def vacate(self) -> None: ...

    async def hand_over(self) -> None: ...

    def close(self) -> None: ...


class Loader:
    """Knows which models are loaded, and evicts some for another.

    `unload_seconds` is how long it waits for a busy one.
    """

    def __init__(self, unload_seconds: float) -> None:
        self.residents: set[Resident] = set()
        self._unload_seconds = unload_seconds
        self._one_load = asyncio.Lock()
        self._one_adapter = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()

    async def load(
        self,
        name: str,
        backend: Backend,
        abandoned: asyncio.Event,
        outgoing: Collection[Resident],
        borrow: Callable[[], Awaitable[MemoryPlan | None]],
    ) -> MemoryPlan | None:
        """Load the backend and return its plan.

        Returns None if `abandoned` is set before the weights are read. `outgoing` are the models
        that a reload replaces, which make way even if they are not evictable. `borrow` comes
        first, and returns a plan if it has made the backend ready with a resident's weights."""
        async with self._one_load:
            if abandoned.is_set():
                return None
            if borrowed := await borrow():
                return borrowed
            log.info("Loading %s", name)
            predecessors = [
                resident.backend
                for resident in outgoing
                if resident in self.residents and type(resident.backend) is type(backend)
            ]
            plan = await run_on_daemon_thread(partial(backend.plan, predecessors))
            has_room = False
            try:
                has_room = await self._make_room_unless(abandoned, plan, outgoing)
            finally:
                if not has_room:
                    await run_on_daemon_thread(backend.drop_plan)
            if not has_room:
                log.info("Not loading %s: no request waits for it any more", name)
                return None
            await run_on_daemon_thread(backend.load)
            return plan

    async def load_adapter(self, backend: Backend) -> MemoryPlan:
        """Load an adapter, and return its plan. Only idle models make way for it.

        It does not queue behind a model's load, which may be waiting for its base to be unused."""
        async with self._one_adapter:
            plan = await run_on_daemon_thread(backend.plan)
            await self.evict_idle(plan)
            await run_on_daemon_thread(backend.load)
            return plan

    async def evict_idle(self, plan: MemoryPlan) -> bool:
        """Evict idle models while the plan does not fit. Return whether no shortage is left.

        It waits for no busy model, which may in turn be waiting for the one that asks."""
        while True:
            await self.settled()
            shortages = await run_on_daemon_thread(plan.shortages)
            if shortages and self._closing:
                continue
            resident = self._next_to_evict(shortages, ())
            if resident is None or math.isinf(resident.idle_since):
                return not shortages
            await resident.vacate()

    def unload(self, backend: Backend) -> None:
        task = asyncio.create_task(_close(backend))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def settled(self) -> None:
        """Wait until all that has been unloaded has given its memory back."""
        if self._closing:
            await asyncio.wait(self._closing)

    async def _make_room_unless(
        self, abandoned: asyncio.Event, plan: MemoryPlan, outgoing: Collection[Resident]
    ) -> bool:
        """Make room for the plan, and return True, unless `abandoned` is set first."""
        making_room = asyncio.create_task(self._make_room(plan, outgoing))
        leaving = asyncio.create_task(abandoned.wait())
        try:
            await asyncio.wait([making_room, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            making_room.cancel()
            leaving.cancel()
            await asyncio.wait([making_room])
        if making_room.cancelled():
            return False
        making_room.result()
        return True

    async def _make_room(self, plan: MemoryPlan, outgoing: Collection[Resident]) -> None:
        while True:
            await self.settled()
            shortages = await run_on_daemon_thread(plan.shortages)
            if shortages and self._closing:
                continue
            resident = self._next_to_evict(shortages, outgoing)
            if resident is None:
                return
            await self._evict(resident, is_outgoing=resident in outgoing)

    def _next_to_evict(
        self, shortages: set[str], outgoing: Collection[Resident]
    ) -> Resident | None:
        """Choose an idle model if there is one, else an outgoing one, else a busy one."""

        def would_help(resident: Resident) -> bool:
            may_go = resident.is_evictable or resident in outgoing
            frees_memory = bool(resident.plan.memories & shortages)
            return may_go and frees_memory and not resident.weights_must_stay

        def rank(resident: Resident) -> tuple[int, float]:
            if resident in outgoing:
                return 1, resident.idle_since
            is_idle = math.isfinite(resident.idle_since)
            return 0 if is_idle else 2, resident.idle_since

        return min(filter(would_help, self.residents), key=rank, default=None)

    async def _evict(self, resident: Resident, *, is_outgoing: bool) -> None:
        try:
            async with asyncio.timeout(self._unload_seconds):
                await (resident.hand_over() if is_outgoing else resident.vacate())
        except TimeoutError:
            busy = f"{resident.name}, which has been busy for {self._unload_seconds:g} s"
            raise StartupError(f"it needs the memory of {busy} (limits.unload_seconds)") from None


async def _close(backend: Backend) -> None:
    try:
        await backend.close()
    except Exception:
        log.exception("A backend failed to close")


async def run_on_daemon_thread(work: Callable[[], T]) -> T:
    """Do work on a thread that, unlike a pool's, does not keep Ctrl-C waiting for a download."""
    result = concurrent.futures.Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
