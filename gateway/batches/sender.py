"""Sends a batch's rows to the running server, as requests of the batch's key."""

from __future__ import annotations

import asyncio

import httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.batches.job import rows_at_once
from gateway.batches.records import Batch
from gateway.batches.rows import Row
from gateway.serving.request_state import BATCH_ROW, RequestState
from gateway.serving.right_of_way import GaveWayError
from gateway.serving.service import Service

# The waits after a backend's outage. Then the row fails, since it may be the cause itself.
_OUTAGE_SECONDS = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)
_FULL_SECONDS = 1.0


class CannotServeError(Exception):
    """This server lacks a batch's key or one of its models."""


def can_serve(service: Service, batch: Batch) -> bool:
    """Return whether a server may run a batch. Others in its state folder may be quite unlike."""
    # Without keys, a server's one client has the empty id.
    client_ids = service.keyring.client_ids or {""}
    has_models = all(model in service.catalog.models for model in batch.models)
    return batch.client_id in client_ids and has_models


def most_sequences(service: Service) -> int:
    """Return how many sequences fill the engine, and leave live requests room in its queue."""
    return max(1, rows_at_once(service.config) // 2)


class RowSender:
    def __init__(self, app: ASGIApp, service: Service, batch: Batch) -> None:
        self._app = app
        self._service = service
        self._batch = batch
        # Only one row asks for a turn, so that rows start in order and batches take turns.
        self._next_in_line = asyncio.Lock()

    async def ask(self, row: Row) -> httpx.Response:
        """Return a row's reply. What is no fault of the row's is waited out."""
        outage_waits = iter(_OUTAGE_SECONDS)
        while True:
            state = self._new_state(row)
            reply = await self._send_in_turn(row, state)
            if reply.status_code == 200:
                if self._has_known_maker(state):
                    return reply
                continue
            # A reload may have taken the model away, which is no answer to the row.
            self._check_served()
            if isinstance(state.interruption, GaveWayError):
                continue
            if reply.status_code == 429:
                await asyncio.sleep(_FULL_SECONDS)
            elif reply.status_code in (502, 503) and (seconds := next(outage_waits, None)):
                await asyncio.sleep(seconds)
            else:
                return reply

    def _new_state(self, row: Row) -> RequestState:
        state = RequestState(row.id, has_access=True, is_batch_row=True)
        clients = {client.id: client for client in self._service.keyring.clients}
        state.client = clients.get(self._batch.client_id)
        state.tenant = state.client_id if len(clients) > 1 else ""
        return state

    async def _send_in_turn(self, row: Row, state: RequestState) -> httpx.Response:
        right_of_way = self._service.right_of_way
        async with self._next_in_line:
            await right_of_way.start_row(state, most_sequences(self._service))
        try:
            self._check_served()
            return await self._send(row, state)
        finally:
            right_of_way.end_row(state)

    async def _send(self, row: Row, state: RequestState) -> httpx.Response:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await self._app({**scope, BATCH_ROW: state}, receive, send)

        request = httpx.Request("POST", f"http://localhost{row.url}", content=row.body)
        reply = await httpx.ASGITransport(app).handle_async_request(request)
        await reply.aread()
        # The header has only exact identities, and a reload may have replaced any other model.
        if identity := state.progress.backend_info().identity:
            reply.headers.setdefault("x-tidemill-identity", identity)
        return reply

    def _check_served(self) -> None:
        if not can_serve(self._service, self._batch):
            raise CannotServeError

    def _has_known_maker(self, state: RequestState) -> bool:
        """Return whether a reply's origin can be told. A reload may have removed its backend."""
        labels = {entry.label for entry in self._service.catalog.entries}
        return state.backend_name is None or state.backend_name in labels
