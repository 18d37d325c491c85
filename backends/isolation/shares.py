"""Shares threads and places between tenants. Without a tenant, no share is enforced."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import anyio

from backends.contract.errors import OverloadedError
from scheduler.shares import Shares

T = TypeVar("T")


class TenantPool:
    """Threads for one kind of work. A tenant has at most half of them."""

    def __init__(self, threads: int) -> None:
        self._threads = anyio.CapacityLimiter(threads)
        self._shares: defaultdict[str, anyio.Semaphore] = defaultdict(
            lambda: anyio.Semaphore(max(1, threads // 2))
        )

    async def run(self, tenant: str, work: Callable[[], T], *, abandon: bool = False) -> T:
        """Run work on a thread. With `abandon`, a cancelled caller does not wait for its end."""
        share = self._shares[tenant] if tenant else contextlib.nullcontext()
        async with share:
            return await anyio.to_thread.run_sync(
                work, limiter=self._threads, abandon_on_cancel=abandon
            )


class Places:
    """A number of places for requests, shared between tenants."""

    def __init__(self, count: int, what: str) -> None:
        self._shares = Shares(count)
        self._limit = f"{count} {what}"

    @contextlib.contextmanager
    def taken(self, tenant: str) -> Iterator[None]:
        """Hold one place, or raise `OverloadedError`."""
        if not self._shares.free:
            raise OverloadedError(f"the limit of {self._limit} has been reached", code="queue_full")
        if not self._shares.allows(tenant, 1, is_shared=bool(tenant)):
            raise OverloadedError(f"this key has its share of the {self._limit}", code="queue_full")
        self._shares.add(tenant, 1)
        try:
            yield
        finally:
            self._shares.add(tenant, -1)
