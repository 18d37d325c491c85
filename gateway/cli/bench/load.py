"""The two ways to load a server: a fixed number of clients, or arrivals at a rate."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Literal, TypeAlias

# Sends one request, given the moment at which it was due.
Send: TypeAlias = Callable[[float], Coroutine[None, None, None]]

_LEAST_REQUESTS = 16
_REQUESTS_PER_CLIENT = 4
_ARRIVAL_SECONDS = 20


@dataclass(frozen=True)
class Load:
    """A number of `requests`, from `level` clients or at `level` arrivals a second."""

    kind: Literal["concurrency", "rate"]
    level: float
    requests: int

    @staticmethod
    def of_clients(clients: int, requests: int | None) -> Load:
        enough = max(_LEAST_REQUESTS, _REQUESTS_PER_CLIENT * clients)
        return Load("concurrency", clients, requests or enough)

    @staticmethod
    def at_rate(rate: float, requests: int | None) -> Load:
        enough = max(_LEAST_REQUESTS, round(_ARRIVAL_SECONDS * rate))
        return Load("rate", rate, requests or enough)

    def __str__(self) -> str:
        if self.kind == "rate":
            return f"{self.level:g} req/s"
        return "1 client" if self.level == 1 else f"{self.level:g} clients"

    async def apply(self, send: Send, seed: int) -> None:
        if self.kind == "rate":
            await self._arrivals(send, seed)
        else:
            await self._clients(send)

    async def _clients(self, send: Send) -> None:
        remaining = iter(range(self.requests))

        async def client() -> None:
            for _ in remaining:
                await send(time.perf_counter())

        await asyncio.gather(*(client() for _ in range(int(self.level))))

    async def _arrivals(self, send: Send, seed: int) -> None:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for offset in arrival_times(self.level, self.requests, seed):
                await asyncio.sleep(start + offset - time.perf_counter())
                group.create_task(send(start + offset))


def arrival_times(rate: float, count: int, seed: int) -> list[float]:
    """Return the times of a Poisson process, in seconds from the first.

    The last time is fixed, so that even a short run offers the stated rate.
    """
    rng = random.Random(seed)
    last = (count - 1) / rate
    between = [rng.uniform(0, last) for _ in range(count - 2)]
    return sorted([0.0, last, *between])[:count]
