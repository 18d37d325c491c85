"""Lets the rows of batches use what live requests leave."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable

from backends.contract.errors import CancelledRequestError
from gateway.serving.keys import Client
from gateway.serving.request_state import RequestState

# A row that gives way loses its work, so rows stay few until this long after a live request.
_QUIET_SECONDS = 10.0
# No event tells that a key's tokens are repaid, or that the server has become quiet.
_POLL_SECONDS = 0.25


class GaveWayError(CancelledRequestError):
    """A row was stopped for a live request, and is to be sent again."""


class RightOfWay:
    """While there are live requests, one row runs. So other clients cannot starve a batch."""

    def __init__(self) -> None:
        # The running rows, oldest first, with their numbers of sequences once those are known.
        self._rows: dict[RequestState, int | None] = {}
        self._live_requests = 0
        # The live requests that wait for a row to leave their key's last place.
        self._held_up = 0
        self._quiet_at = 0.0
        # Set and replaced whenever a row is admitted or ends.
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def taken_by(self, state: RequestState, sequences: int) -> AsyncIterator[None]:
        """Have rows give way to a request. If that is a row itself, count its sequences."""
        if state in self._rows:
            self._rows[state] = sequences
            self._notify()
            yield
            return
        self._live_requests += 1
        try:
            _stop(list(self._rows)[1:])
            if state.client:
                await self._free_a_place(state.client)
            yield
        finally:
            self._live_requests -= 1
            self._quiet_at = time.monotonic() + _QUIET_SECONDS

    async def start_row(self, state: RequestState, most_sequences: int) -> None:
        """Wait until all rows together have fewer than `most_sequences`. `end_row` must follow."""
        while not self._has_room(state.client, most_sequences):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.wait()
        self._rows[state] = None

    def end_row(self, state: RequestState) -> None:
        del self._rows[state]
        self._notify()

    def _has_room(self, client: Client | None, most_sequences: int) -> bool:
        # A row that is still being parsed may turn out to take all the room.
        if self._held_up or None in self._rows.values():
            return False
        is_busy = self._live_requests or time.monotonic() < self._quiet_at
        if is_busy and self._rows:
            return False
        if sum(filter(None, self._rows.values())) >= most_sequences:
            return False
        return client is None or client.can_spare_a_row(len(self._rows_of(client)))

    async def _free_a_place(self, client: Client) -> None:
        """Stop even the oldest row, if it would cost its key's live request a 429."""
        self._held_up += 1
        try:
            while client.is_full and (rows := self._rows_of(client)):
                _stop(rows)
                await self._changed.wait()
        finally:
            self._held_up -= 1

    def _rows_of(self, client: Client) -> list[RequestState]:
        return [row for row in self._rows if row.client is client]

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _stop(rows: Iterable[RequestState]) -> None:
    for row in rows:
        row.interrupt(GaveWayError("the row gave way to a live request", code="gave_way"))
