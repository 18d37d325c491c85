"""Runs the batches that this server was given, and takes over those of servers that are gone."""

from __future__ import annotations

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict

from starlette.types import ASGIApp

from gateway.batches.records import Batch
from gateway.batches.run import BatchRun
from gateway.batches.sender import CannotServeError, can_serve
from gateway.batches.store import BatchStore
from gateway.batches.workspace import Workspace
from gateway.serving.service import Service

log = logging.getLogger("tidemill.batch")

# How soon it notices what other servers have done: a cancellation, or a death.
_POLL_SECONDS = 1.0
_SWEEP_SECONDS = 600
# After a fault such as a full disk.
_RETRY_SECONDS = 30


class BatchRunner:
    """A key's batches run one after another, and different keys' side by side."""

    def __init__(self, app: ASGIApp, service: Service, store: BatchStore) -> None:
        self._app = app
        self._service = service
        self._store = store
        self._runs: dict[str, BatchRun] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_models = asyncio.Event()
        self._is_stopped = False

    def start(self) -> None:
        """Begin to answer rows. Call it once the models are loaded."""
        self._has_models.set()
        self._keep(asyncio.create_task(self._keep_watching()))

    async def stop(self) -> None:
        """Drop the rows that run. Their batches go on at the next start, or at another server."""
        self._is_stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def take(self, batch: Batch, workspace: Workspace) -> None:
        """Run a batch whose workspace the caller has locked."""
        if self._is_stopped:
            workspace.release()
            return
        run = BatchRun(self._app, self._service, self._store, batch, workspace)
        self._runs[batch.id] = run
        self._keep(asyncio.create_task(self._run(run)))

    def note(self, batch: Batch) -> None:
        """Take note of a batch's present status."""
        if batch.id in self._runs and not batch.wants_answers:
            self._runs[batch.id].stop()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _run(self, run: BatchRun) -> None:
        batch = run.batch
        try:
            await self._has_models.wait()
            await run.run(self._turns[batch.client_id])
        except CannotServeError:
            log.warning("%s waits for a server that has its key and its models", batch.id)
        except Exception:
            log.exception("%s has stopped, and is tried again in %d s", batch.id, _RETRY_SECONDS)
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._runs[batch.id]
            await run.close()

    async def _keep_watching(self) -> None:
        sweep_at = 0.0
        while True:
            try:
                await self._look_at_unfinished()
                if time.monotonic() >= sweep_at:
                    sweep_at = time.monotonic() + _SWEEP_SECONDS
                    await asyncio.to_thread(self._store.sweep)
            except (OSError, sqlite3.Error) as error:
                log.error("The store of batches failed: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(_POLL_SECONDS)

    async def _look_at_unfinished(self) -> None:
        for batch in await asyncio.to_thread(self._store.unfinished):
            if batch.id in self._runs:
                self.note(batch)
            # To end a batch needs neither its key nor its models.
            elif can_serve(self._service, batch) or not batch.wants_answers:
                await self._take_over(batch)

    async def _take_over(self, batch: Batch) -> None:
        workspace = await asyncio.to_thread(self._store.claim, batch)
        if workspace:
            log.info("Going on with %s", batch.id)
            self.take(batch, workspace)
