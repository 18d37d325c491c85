"""Puts a batch's rows through the server's own routes, with no socket between."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import orjson

from backends.contract.errors import StartupError
from backends.runtime.options import LocalOptions
from gateway.batches.origins import Origins
from gateway.batches.output import failure_of, result_of
from gateway.batches.rows import Row
from gateway.config.schema import Config

# The finished rows that may wait for a slow earlier one, as a multiple of those that run.
_LOOKAHEAD = 8
_HELD_BYTES = 128 << 20
_RETRY_SECONDS = 0.1


def rows_at_once(config: Config) -> int:
    """Return how many rows keep the smallest engine busy without filling its queue."""
    local: list[LocalOptions] = [entry.options for entry in config.backends if entry.is_local]
    engines = local or [LocalOptions("")]
    return min(min(options.max_waiting, 2 * options.max_num_seqs) for options in engines)


class BatchJob:
    """Sends rows side by side, and writes their results in order."""

    def __init__(
        self,
        client: httpx.AsyncClient,
        origins: Origins,
        at_once: int,
        on_answer: Callable[[], object],
    ) -> None:
        self._client = client
        self._origins = origins
        self._at_once = at_once
        self._on_answer = on_answer
        self._turns = asyncio.Semaphore(at_once)
        self._in_flight = 0
        self._held_bytes = 0

    async def run(self, rows: Iterator[Row], write: Callable[[dict[str, Any]], None]) -> None:
        unwritten: deque[asyncio.Task[tuple[dict[str, Any], int]]] = deque()
        try:
            while True:
                while self._has_room(len(unwritten)):
                    row = next(rows, None)
                    if row is None:
                        break
                    self._held_bytes += len(row.body)
                    unwritten.append(asyncio.create_task(self._answer(row)))
                if not unwritten:
                    return
                result, size = await unwritten[0]
                write(result)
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
            # While others run, a full queue will have room again.
            while reply.status_code == 429 and self._in_flight:
                await asyncio.sleep(_RETRY_SECONDS)
                reply = await self._ask(row)
        body = orjson.loads(reply.content)
        if reply.status_code in (429, 502, 503):
            # No fault of the row's, so a later run is to try it again.
            raise StartupError(f"stopped at line {row.line}: {body['error']['message']}")
        self._held_bytes += len(reply.content)
        self._on_answer()
        ignored = reply.headers.get("x-tidemill-ignored")
        backend_name = reply.headers.get("x-tidemill-backend")
        origin = self._origins.of_reply(backend_name, reply.headers.get("x-tidemill-identity"))
        result = result_of(row, reply.status_code, body, ignored, origin)
        return result, len(row.body) + len(reply.content)

    async def _ask(self, row: Row) -> httpx.Response:
        self._in_flight += 1
        try:
            return await self._client.post(row.url, content=row.body)
        finally:
            self._in_flight -= 1
