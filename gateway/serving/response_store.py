"""Keeps finished responses, for later requests to refer to. Only its owner finds a response."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Callable
from typing import TypeVar

from backends.contract.errors import UnavailableError
from backends.isolation.shares import Lane
from gateway.config.schema import ServerOptions
from gateway.serving.call import Call
from gateway.serving.response_rows import NoRoomError, ResponseRows, Turn
from gateway.serving.state import state_folder

log = logging.getLogger("tidemill.responses")

T = TypeVar("T")
_FILE_NAME = "responses.db"
_DAY_SECONDS = 86400
_EXPIRY_SECONDS = 600


class ResponseStore:
    def __init__(self, options: ServerOptions, *, is_shared: bool) -> None:
        """It `is_shared` if there are several keys."""
        self.is_shared = is_shared
        # Called with the owner and the id of a response that a client deletes.
        self.on_delete: Callable[[str, str], None] | None = None
        self._room = options.response_total_bytes
        self._thread = Lane(1)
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

    async def find(self, call: Call, name: str) -> Turn | None:
        return await self._ask(call, lambda rows: rows.find(call.owner, name))

    async def conversation(self, call: Call, name: str) -> list[Turn]:
        """The turns up to this response, oldest first. Empty if there is no such response."""
        return await self._ask(call, lambda rows: rows.conversation(call.owner, name)) or []

    async def delete(self, call: Call, name: str) -> bool:
        """Tells whether there was such a response."""
        if self.on_delete:
            self.on_delete(call.owner, name)
        return bool(await self._ask(call, lambda rows: rows.delete(call.owner, name)))

    async def keep(self, call: Call, name: str, parent: str | None, turn: Turn) -> bool:
        """Tells whether it is stored. Raises `ParentGoneError` if the parent no longer is."""
        return await self._thread.run(call.tenant, lambda: self.add(call.owner, name, parent, turn))

    def add(self, owner: str, name: str, parent: str | None, turn: Turn) -> bool:
        """As `keep`, on the calling thread."""
        if self._rows is None:
            return False
        try:
            self._rows.add(owner, name, parent, turn, room=self._room, is_shared=self.is_shared)
        except NoRoomError:
            log.warning("A response does not fit response_total_bytes, and is not stored")
        except sqlite3.Error as error:
            log.error("A response could not be stored: %s", error)
        else:
            return True
        return False

    async def _ask(self, call: Call, work: Callable[[ResponseRows], T]) -> T | None:
        if (rows := self._rows) is None:
            return None
        try:
            return await self._thread.run(call.tenant, lambda: work(rows))
        except sqlite3.Error as error:
            log.error("The store of responses failed: %s", error)
            raise UnavailableError(f"the store of responses failed: {error}") from error

    async def _keep_expiring(self, rows: ResponseRows) -> None:
        while True:
            # What fails now is done next time.
            with contextlib.suppress(sqlite3.Error):
                await self._thread.run("", rows.expire)
            await asyncio.sleep(_EXPIRY_SECONDS)
