"""Puts a batch's rows through the server's own routes, with no socket between."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

import httpx
import orjson

from backends.runtime.options import LocalOptions
from gateway.batches.origins import Origins
from gateway.batches.output import failure_of, result_of
from gateway.batches.rows import Row
from gateway.config.schema import Config

# The finished rows that may wait for a slow earlier one, as a multiple of those that run.
_LOOKAHEAD = 8
_HELD_BYTES = 128 << 20

T = TypeVar("T")


class Offload(Protocol):
    """Does work that grows with a row: reading, parsing and writing."""

    async def __call__(self, work: Callable[[], T], /) -> T: ...


async def _in_place(work: Callable[[], T]) -> T:
    return work()


def _tell_nobody() -> None:
    pass


def rows_at_once(config: Config) -> int:
    """Return how many rows keep the smallest engine busy without filling its queue."""
    local: list[LocalOptions] = [entry.options for entry in config.backends if entry.is_local]
    engines = local or [LocalOptions("")]
    return min(min(options.max_waiting, 2 * options.max_num_seqs) for options in engines)


class BatchJob:
    """Sends rows side by side, and writes their results in order."""

    def __init__(
        self,
        ask: Callable[[Row], Awaitable[httpx.Response]],
        origins: Origins,
        at_once: int,
        on_answer: Callable[[], object] = _tell_nobody,
        offload: Offload = _in_place,
    ) -> None:
        self._ask = ask
        self._origins = origins
        self._at_once = at_once
        self._on_answer = on_answer
        self._turns = asyncio.Semaphore(at_once)
        self._offload = offload
        self._held_bytes = 0

    async def run(self, rows: Iterator[Row], write: Callable[[dict[str, Any]], None]) -> None:
        unwritten: deque[asyncio.Task[tuple[dict[str, Any], int]]] = deque()
        try:
            while True:
                while self._has_room(len(unwritten)):
                    row = await self._offload(lambda: next(rows, None))
                    if row is None:
                        break
                    self._held_bytes += len(row.body)
                    unwritten.append(asyncio.create_task(self._answer(row)))
                if not unwritten:
                    return
                result, size = await unwritten[0]
                await self._offload(partial(write, result))
                unwritten.popleft()
                self._held_bytes -= size
        finally:
            for task in unwritten:
                task.cancel()
            await asyncio.gather(*unwritten, return_exceptions=True)

    def _has_room(self, unwritten: int) -> bool:
        return unwritten < _LOOKAHEAD * self._at_once and self._held_bytes < _HELD_BYTES

    async def _answer(self, row: Row) -> tuple[dict[str, Any], int]:
        """Return a row's result, and the bytes that the two hold until it is written."""
        if row.fault:
            self._on_answer()
            return failure_of(row, row.fault, "invalid_row"), 0
        async with self._turns:
            reply = await self._ask(row)
        self._held_bytes += len(reply.content)
        self._on_answer()
        ignored = reply.headers.get("x-tidemill-ignored")
        backend_name = reply.headers.get("x-tidemill-backend")
        origin = self._origins.of_reply(backend_name, reply.headers.get("x-tidemill-identity"))
        body = await self._offload(lambda: orjson.loads(reply.content))
        result = result_of(row, reply.status_code, body, ignored, origin)
        return result, len(row.body) + len(reply.content)
