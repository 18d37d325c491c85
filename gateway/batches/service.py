"""A server's files and batches, as its routes use them."""

from __future__ import annotations

import contextlib
import logging
import sqlite3
from collections.abc import Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp

from backends.contract.errors import ConflictError, ForbiddenError, RequestError, UnavailableError
from backends.isolation.shares import TenantPool
from gateway.batches.records import Batch
from gateway.batches.runner import BatchRunner
from gateway.batches.store import BatchStore
from gateway.batches.validation import conclude, only_model, survey
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.state_folder import state_folder

log = logging.getLogger("tidemill.batch")

T = TypeVar("T")
_DAY_SECONDS = 86400
# In place of for ever, since an expiry is a whole number.
_MOST_DAYS = 36500


class BatchService:
    """Uses the store on threads, and gives new batches to the runner."""

    def __init__(self, app: ASGIApp, service: Service, store: BatchStore) -> None:
        self.store = store
        self.runner = BatchRunner(app, service, store)
        self._service = service
        self._threads = TenantPool(4)
        # Apart, so that seconds of reading rows do not hold up a client that polls.
        self._validating = TenantPool(2)

    @staticmethod
    def of(request: Request) -> BatchService:
        """Return the server's batches, or refuse the request if it keeps none."""
        batches: BatchService | None = request.app.state.batches
        if batches:
            return batches
        cause = _why_off(Service.of(request)) or "its state folder cannot be used; see its log"
        message = f"this server keeps no files or batches, since {cause}"
        raise ForbiddenError(message, code="storage_disabled")

    async def close(self) -> None:
        await self.runner.stop()
        await self._threads.run("", self.store.close)

    async def on_thread(self, state: RequestState, work: Callable[[], T]) -> T:
        """Do a request's work on the store."""
        try:
            return await self._threads.run(state.tenant, work)
        except (OSError, sqlite3.Error) as error:
            log.error("The store of batches failed: %s", error)
            # Without the server's paths.
            cause = error.strerror if isinstance(error, OSError) else error
            raise UnavailableError(f"the store of batches failed: {cause}") from error

    async def create(self, state: RequestState, batch: Batch) -> None:
        """Check a new batch's rows, store it, and start it unless it has failed."""
        store = self.store
        await self._validate(state, batch)
        # Locked before other servers can see the batch, so that it runs where it was sent.
        workspace = await self.on_thread(state, lambda: store.begin(batch.client_id, batch.id))
        async with contextlib.AsyncExitStack() as unless_taken:
            unless_taken.push_async_callback(
                self.on_thread, state, lambda: store.abandon(workspace)
            )
            await self.on_thread(state, lambda: store.add_batch(batch, workspace))
            if not batch.has_ended:
                unless_taken.pop_all()
                self.runner.take(batch, workspace)

    async def cancel(self, state: RequestState, batch_id: str) -> Batch:
        def mark() -> Batch:
            with self.store.changing(state.client_id, batch_id) as batch:
                if batch.status == "in_progress":
                    batch.reach("cancelling")
                elif batch.status not in ("cancelling", "cancelled"):
                    message = f"a batch whose status is {batch.status} cannot be cancelled"
                    raise ConflictError(message, code="batch_not_cancellable")
            return batch

        batch = await self.on_thread(state, mark)
        self.runner.note(batch)
        return batch

    async def _validate(self, state: RequestState, batch: Batch) -> None:
        service = self._service
        store = self.store
        file = await self.on_thread(state, lambda: store.file(batch.client_id, batch.input_file_id))
        if file.purpose != "batch":
            message = f"the file's purpose must be batch, not {file.purpose}"
            raise RequestError(message, param="input_file_id")
        batch.default_model = only_model(service.catalog)
        path = store.path_of(file.id)
        found = await self._validating.run(
            state.tenant, lambda: survey(batch, path, service.limits)
        )
        conclude(batch, found, service.catalog)


def open_batches(app: ASGIApp, service: Service) -> BatchService | None:
    """Open the store, unless the server is to keep nothing or cannot."""
    if _why_off(service):
        return None
    options = service.config.server
    keep_seconds = int(min(options.response_keep_days, _MOST_DAYS) * _DAY_SECONDS)

    def is_shared() -> bool:
        return len(service.keyring.clients) > 1

    try:
        folder = state_folder(options) / "batches"
        store = BatchStore(folder, options.file_total_bytes, keep_seconds, is_shared)
    except (OSError, sqlite3.Error) as error:
        log.warning("Files and batches are refused, since their store cannot be used: %s", error)
        return None
    return BatchService(app, service, store)


def _why_off(service: Service) -> str | None:
    options = service.config.server
    if not options.store_responses:
        return "it was started with --no-store-responses"
    if not options.response_keep_days:
        return "its response_keep_days is 0"
    return None
