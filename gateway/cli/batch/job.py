"""Runs a batch on a server of its own, which has no socket."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
from tqdm import tqdm

from backends.contract.errors import StartupError
from gateway.batches.job import BatchJob, rows_at_once
from gateway.batches.origins import Origins
from gateway.batches.output import Output, Tally, opened_output
from gateway.batches.rows import URLS, Row, lines_of, read_rows
from gateway.config.schema import Config, ServerOptions
from gateway.server.gateway import Gateway

log = logging.getLogger("tidemill.batch")

_RETRY_SECONDS = 0.1


def for_a_job(config: Config) -> Config:
    """Return the config of a server that only this process asks."""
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
    return replace(config, server=server, keys=())


def run_job(config: Config, source: Path, target: Path, *, retries: bool = False) -> Tally:
    """Answer the rows of `source` that `target` lacks. With `retries`, those that failed too."""
    config = for_a_job(config)
    total = sum(1 for _ in lines_of(source, config.limits.body_bytes))
    if target.exists() and target.samefile(source):
        raise StartupError("the output must be another file than the input")
    job = " ".join(str(entry.serving.model or entry.names[0]) for entry in config.backends)
    all_rows = partial(read_rows, source, job, URLS, config.limits)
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
                job = BatchJob(_Sender(client).ask, origins, rows_at_once(config), bar.update)
                if failed:
                    with output.replacing_failures() as replace_next:
                        await job.run(failed, replace_next)
                await job.run(rows, output.write)
    finally:
        await gateway.close()


class _Sender:
    """Sends rows, and stops the job at a failure that is no fault of a row's."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._in_flight = 0

    async def ask(self, row: Row) -> httpx.Response:
        reply = await self._send(row)
        # While others run, a full queue will have room again.
        while reply.status_code == 429 and self._in_flight:
            await asyncio.sleep(_RETRY_SECONDS)
            reply = await self._send(row)
        if reply.status_code in (429, 502, 503):
            # So that a later run tries it again.
            raise StartupError(f"stopped at line {row.line}: {reply.json()['error']['message']}")
        return reply

    async def _send(self, row: Row) -> httpx.Response:
        self._in_flight += 1
        try:
            return await self._client.post(row.url, content=row.body)
        finally:
            self._in_flight -= 1
