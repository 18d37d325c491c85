"""Puts a batch's rows through the server's own routes, with no socket between."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import orjson
from tqdm import tqdm

from backends.contract.errors import StartupError
from backends.runtime.options import LocalOptions
from gateway.cli.batch.origins import Origins
from gateway.cli.batch.output import Output, Tally, failure_of, opened_output, result_of
from gateway.cli.batch.rows import Row, lines_of, read_rows
from gateway.config.schema import Config, ServerOptions
from gateway.server.gateway import Gateway

log = logging.getLogger("tidemill.batch")

_URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
)
# The finished rows that may wait for a slow earlier one, as a multiple of those that run.
_LOOKAHEAD = 8
_HELD_BYTES = 128 << 20
_RETRY_SECONDS = 0.1


def run_job(config: Config, source: Path, target: Path, *, retries: bool = False) -> Tally:
    """Answer the rows of `source` that `target` lacks. With `retries`, those that failed too."""
    if config.store_state is not None:
        raise StartupError("no model: name one, or give --config")
    # The output file is all that a job keeps.
    server = ServerOptions(
        enable_log_requests=False,
        store_responses=False,
        memory_limit=config.server.memory_limit,
        state_dir=config.server.state_dir,
        thought_secret=config.server.thought_secret,
    )
    config = replace(config, server=server, keys=())
    total = sum(1 for _ in lines_of(source, config.limits.body_bytes))
    if target.exists() and target.samefile(source):
        raise StartupError("the output must be another file than the input")
    job = " ".join(str(entry.serving.model or entry.names[0]) for entry in config.backends)
    all_rows = partial(read_rows, source, job, _URLS, config.limits)
    with opened_output(target) as output, closing(all_rows()) as rows, closing(all_rows()) as again:
        output.catch_up(rows, retries=retries)
        failed = output.failed_among(again) if retries and output.tally.errors else None
        has_work = failed or output.tally.rows < total
        if has_work and output.unattributed_rows:
            message = "%d replies in %s do not say what made them; make sure it was this model"
            log.warning(message, output.unattributed_rows, target)
        try:
            if has_work or output.origins:
                asyncio.run(_run(config, failed, rows, output, total))
        except KeyboardInterrupt:
            done = f"{output.tally.rows} of {total} rows"
            print(f"Stopped after {done}. The same command goes on from there.", file=sys.stderr)
            raise
        return output.tally


async def _run(
    config: Config, failed: Iterator[Row] | None, rows: Iterator[Row], output: Output, total: int
) -> None:
    """Answer the `failed` rows again, and then the `rows` that have no reply yet."""
    done = output.tally.rows
    if failed:
        done -= output.tally.errors
    gateway = Gateway(config)
    try:
        await gateway.load()
        origins = Origins(gateway.service.catalog, output.origins)
        await origins.check_earlier()
        transport = httpx.ASGITransport(gateway.app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            with tqdm(total=total, initial=done, unit="row") as bar:
                job = _Job(client, origins, _rows_at_once(config), bar.update)
                if failed:
                    with output.replacing_failures() as replace_next:
                        await job.run(failed, replace_next)
                await job.run(rows, output.write)
    finally:
        await gateway.close()


def _rows_at_once(config: Config) -> int:
    """Return how many rows keep the smallest engine busy without filling its queue."""
    local: list[LocalOptions] = [entry.options for entry in config.backends if entry.is_local]
    engines = local or [LocalOptions("")]
    return min(min(options.max_waiting, 2 * options.max_num_seqs) for options in engines)


class _Job:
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
