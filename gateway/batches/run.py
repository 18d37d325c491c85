"""Takes one batch from wherever it stands to its end."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from starlette.types import ASGIApp

from backends.contract.errors import StartupError
from gateway.batches.job import BatchJob
from gateway.batches.origins import ModelChangedError, Origins
from gateway.batches.output import Output
from gateway.batches.records import Batch, batch_error
from gateway.batches.results import REPLIES, finish
from gateway.batches.rows import Row
from gateway.batches.sender import RowSender, most_sequences
from gateway.batches.store import BatchStore, QuotaError
from gateway.batches.validation import rows_of
from gateway.batches.workspace import Workspace
from gateway.serving.service import Service

T = TypeVar("T")


class BatchRun:
    """A batch whose workspace this server holds. `close` must follow."""

    def __init__(
        self, app: ASGIApp, service: Service, store: BatchStore, batch: Batch, workspace: Workspace
    ) -> None:
        self.batch = batch
        self._app = app
        self._service = service
        self._store = store
        self._workspace = workspace
        self._stopped = asyncio.Event()
        # One thread, so that a write whose task was cancelled still ends before the next step.
        self._thread = ThreadPoolExecutor(1, "batch")
        self._opened = ExitStack()

    def stop(self) -> None:
        """Answer no more rows, since the batch is cancelled or has expired."""
        self._stopped.set()

    async def run(self, turn: asyncio.Lock) -> None:
        """Answer rows once it has the `turn`, and end the batch. May raise `CannotServeError`."""
        if self.batch.wants_answers:
            try:
                await self._answer_until_stopped(turn)
            except ModelChangedError as error:
                await self._note_failure("model_changed", error.change)
            except QuotaError as error:
                await self._note_failure("storage_quota_exceeded", str(error))
            except StartupError:
                await self._note_failure("server_error", "the batch's stored files are damaged")
        limits = self._service.limits
        await self._on_thread(self._opened.close)
        await self._on_thread(lambda: finish(self._store, self.batch, self._workspace, limits))

    async def close(self) -> None:
        """Let go of the batch, so that any server can go on with it."""

        def let_go() -> None:
            try:
                self._opened.close()
            finally:
                self._workspace.release()

        done = self._thread.submit(let_go)
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(done))

    async def _answer_until_stopped(self, turn: asyncio.Lock) -> None:
        answering = asyncio.create_task(self._answer(turn))
        stopping = asyncio.create_task(self._stopped.wait())
        tasks = (answering, stopping)
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not answering.cancelled():
            answering.result()

    async def _answer(self, turn: asyncio.Lock) -> None:
        async with turn:
            rows, output = await self._on_thread(self._catch_up)
            origins = Origins(self._service.catalog, output.origins)
            sender = RowSender(self._app, self._service, self.batch)
            job = BatchJob(
                sender.ask, origins, most_sequences(self._service), offload=self._on_thread
            )
            await job.run(rows, lambda result: self._write(output, result))

    def _catch_up(self) -> tuple[Iterator[Row], Output]:
        """Return the rows that have no reply yet, and the file for those."""
        source = self._store.path_of(self.batch.input_file_id)
        rows = rows_of(self.batch, source, self._service.limits)
        self._opened.enter_context(closing(rows))
        output = Output(self._workspace.private_file(REPLIES), self._opened)
        output.catch_up(rows)
        self._note_progress(output)
        return rows, output

    def _write(self, output: Output, result: dict[str, Any]) -> None:
        output.write(result)
        self._note_progress(output)

    def _note_progress(self, output: Output) -> None:
        with self._store.changing(self.batch.client_id, self.batch.id) as batch:
            batch.completed = output.tally.rows - output.tally.errors
            batch.failed = output.tally.errors
        if output.tally.rows < batch.total:
            written = (self._workspace.folder / REPLIES).stat().st_size
            size = batch.reserved_bytes + written
            self._store.reserve(batch.client_id, self._workspace, size, batch.promised_bytes)

    async def _note_failure(self, code: str, message: str) -> None:
        def note() -> None:
            with self._store.changing(self.batch.client_id, self.batch.id) as batch:
                batch.errors = [batch_error(code, message)]

        await self._on_thread(note)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
