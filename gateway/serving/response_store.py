"""Keeps finished responses, for later requests to refer to. A client finds only its own."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable
from typing import TypeVar

from backends.contract.errors import UnavailableError
from backends.isolation.shares import TenantPool
from gateway.config.schema import ServerOptions
from gateway.serving.request_state import RequestState
from gateway.serving.response_rows import NoRoomError, ResponseRows, Turn
from gateway.serving.state_folder import state_folder

log = logging.getLogger("tidemill.responses")

T = TypeVar("T")
_FILE_NAME = "responses.db"
_DAY_SECONDS = 86400
_EXPIRY_SECONDS = 600


class ResponseStore:
    """Uses the file of stored responses on a thread of its own."""

    def __init__(self, options: ServerOptions, client_ids: set[str]) -> None:
        self.client_ids = client_ids
        # Called with the ids of a client and of a response that it deletes.
        self.on_delete: Callable[[str, str], None] | None = None
        self._room = options.response_total_bytes
        self._thread = TenantPool(1)
        self._rows: ResponseRows | None = None
        self._expiring: asyncio.Task[None] | None = None
        if not options.store_responses:
            return
        try:
            path = state_folder(options) / _FILE_NAME
            self._rows = ResponseRows(path, options.response_keep_days * _DAY_SECONDS)
        except (OSError, sqlite3.Error) as error:
            log.warning("Responses are not stored, since %s cannot be used: %s", _FILE_NAME, error)

    @property
    def is_on(self) -> bool:
        return self._rows is not None

    def start(self) -> None:
        if self._rows:
            self._expiring = asyncio.create_task(self._keep_expiring(self._rows))

    async def close(self) -> None:
        if self._expiring:
            self._expiring.cancel()
            await asyncio.wait([self._expiring])
        if self._rows:
            await self._thread.run("", self._rows.close)

    async def find(self, state: RequestState, response_id: str) -> Turn | None:
        return await self._query(state, lambda rows: rows.find(state.client_id, response_id))

    async def conversation(self, state: RequestState, response_id: str) -> list[Turn]:
        """Return the turns up to this response, oldest first, or none if it is unknown."""
        return (
            await self._query(state, lambda rows: rows.conversation(state.client_id, response_id))
            or []
        )

    async def delete(self, state: RequestState, response_id: str) -> bool:
        """Delete a response, and return whether there was one."""
        if self.on_delete:
            self.on_delete(state.client_id, response_id)
        return bool(
            await self._query(state, lambda rows: rows.delete(state.client_id, response_id))
        )

    async def keep(
        self, state: RequestState, response_id: str, parent: str | None, turn: Turn
    ) -> bool:
        """Store a turn, and return whether that worked. It may raise `ParentGoneError`."""
        return await self._thread.run(
            state.tenant, lambda: self.add(state.client_id, response_id, parent, turn)
        )

    def add(self, client_id: str, response_id: str, parent: str | None, turn: Turn) -> bool:
        """Do what `keep` does, on the calling thread."""
        if self._rows is None:
            return False
        rivals = self.client_ids - {client_id}
        try:
            self._rows.add(client_id, response_id, parent, turn, room=self._room, rivals=rivals)
        except NoRoomError:
            log.warning("A response does not fit response_total_bytes, and is not stored")
        except sqlite3.Error as error:
            log.error("A response could not be stored: %s", error)
        else:
            return True
        return False

    async def _query(self, state: RequestState, work: Callable[[ResponseRows], T]) -> T | None:
        rows = self._rows
        if rows is None:
            return None
        try:
            return await self._thread.run(state.tenant, lambda: work(rows))
        except sqlite3.Error as error:
            log.error("The store of responses failed: %s", error)
            raise UnavailableError(f"the store of responses failed: {error}") from error

    async def _keep_expiring(self, rows: ResponseRows) -> None:
        while True:
            # What fails now is done next time.
            with contextlib.suppress(sqlite3.Error):
                await self._thread.run("", rows.expire)
            await asyncio.sleep(_EXPIRY_SECONDS)
