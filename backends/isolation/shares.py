"""Threads and places, of which no tenant can take all. The tenant "" stands for everybody."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import anyio

from backends.contract.errors import OverloadedError

T = TypeVar("T")


class Lane:
    """Threads for one kind of work. A tenant has at most half of them."""

    def __init__(self, threads: int) -> None:
        self._threads = anyio.CapacityLimiter(threads)
        self._shares: defaultdict[str, anyio.Semaphore] = defaultdict(
            lambda: anyio.Semaphore(max(1, threads // 2))
        )

    async def run(self, tenant: str, work: Callable[[], T], *, abandon: bool = False) -> T:
        """With `abandon`, a caller that is cancelled does not wait for the work to end."""
        async with self._shares[tenant] if tenant else contextlib.nullcontext():
            return await anyio.to_thread.run_sync(
                work, limiter=self._threads, abandon_on_cancel=abandon
            )


class Places:
    """No tenant holds more than is free, so there is always room for another one."""

    def __init__(self, count: int, what: str) -> None:
        self._count, self._what = count, what
        self._taken: Counter[str] = Counter()

    @contextlib.contextmanager
    def taken(self, tenant: str) -> Iterator[None]:
        limit, free = f"{self._count} {self._what}", self._count - self._taken.total()
        if not free:
            raise OverloadedError(f"the limit of {limit} has been reached", code="queue_full")
        if tenant and self._taken[tenant] >= free:
            raise OverloadedError(f"this key has its share of the {limit}", code="queue_full")
        self._taken[tenant] += 1
        try:
            yield
        finally:
            self._taken[tenant] -= 1
