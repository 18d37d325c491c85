"""The SQLite file of stored responses. Any number of servers may have it open.

A row has only its own turn's input, and names the response that it continues. A response that is
deleted or has expired is hidden at once, and its row goes when no other row continues it.
The column `owner` holds a client's id.
"""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from gateway.serving.database import empty_log, number, open_database, transaction
from scheduler.shares import share_of

APPLICATION_ID = 0x74696472
VERSION = 1
_SCHEMA = """
CREATE TABLE responses (
    owner TEXT NOT NULL, id TEXT NOT NULL, parent TEXT, expires_at REAL NOT NULL,
    is_hidden INTEGER NOT NULL, size INTEGER NOT NULL, input BLOB NOT NULL, response BLOB NOT NULL,
    PRIMARY KEY (owner, id)
);
CREATE INDEX by_parent ON responses (owner, parent);
CREATE INDEX by_expiry ON responses (expires_at) WHERE NOT is_hidden;
CREATE INDEX by_owner_and_expiry ON responses (owner, expires_at) WHERE NOT is_hidden;
CREATE TABLE usage (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE TRIGGER added AFTER INSERT ON responses BEGIN
    INSERT INTO usage VALUES (new.owner, new.size)
    ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER removed AFTER DELETE ON responses BEGIN
    UPDATE usage SET size = size - old.size WHERE owner = old.owner;
END;
"""
# What a row takes beside its texts.
_OVERHEAD_BYTES = 512


@dataclass(frozen=True)
class Turn:
    """One stored response with its own input."""

    # A JSON list of the input items that this turn added.
    input: bytes
    # The response object, as JSON.
    response: bytes

    @property
    def size(self) -> int:
        return len(self.input) + len(self.response)


class NoRoomError(Exception):
    """A response does not fit its client's share."""


class ParentGoneError(Exception):
    """The response that a new one continues has been deleted meanwhile."""


class ResponseRows:
    """The stored responses, for one thread at a time. Any method may raise `sqlite3.Error`."""

    def __init__(self, path: Path, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        self._database = open_database(path, _SCHEMA, APPLICATION_ID, VERSION)

    def close(self) -> None:
        self._database.close()

    def find(self, client_id: str, response_id: str) -> Turn | None:
        row = self._database.execute(
            "SELECT input, response FROM responses "
            "WHERE owner = ? AND id = ? AND NOT is_hidden AND expires_at > ?",
            (client_id, response_id, time.time()),
        ).fetchone()
        return Turn(*row) if row else None

    def conversation(self, client_id: str, response_id: str) -> list[Turn]:
        """Return the turns up to this response, oldest first, or none if it is unknown."""
        turns = []
        with transaction(self._database, "DEFERRED"):
            parent = response_id if self.find(client_id, response_id) else None
            while parent is not None:
                query = "SELECT parent, input, response FROM responses WHERE owner = ? AND id = ?"
                parent, *texts = self._database.execute(query, (client_id, parent)).fetchone()
                turns.append(Turn(*texts))
        return turns[::-1]

    def add(
        self,
        client_id: str,
        response_id: str,
        parent: str | None,
        turn: Turn,
        *,
        room: int,
        rivals: Collection[str],
    ) -> None:
        """Store a turn within the client's share of `room`, or raise `NoRoomError`.

        `rivals` are the server's other clients, whose responses never make way. The client's own
        do, and those of keys that the server no longer has, but only if that makes enough room.
        """
        size = turn.size + _OVERHEAD_BYTES
        expires_at = time.time() + self._keep_seconds
        with transaction(self._database, "IMMEDIATE"):
            if parent is not None and not self._has_row(client_id, parent):
                raise ParentGoneError
            self._database.execute(
                "INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?, FALSE, ?, ?, ?)",
                (client_id, response_id, parent, expires_at, size, turn.input, turn.response),
            )
            usage = self._usage()
            held_by_rivals = sum(usage.get(rival, 0) for rival in rivals)
            allowed = share_of(room, held_by_rivals, is_shared=bool(rivals))
            while self._usage()[client_id] > allowed:
                self._evict_oldest([client_id], sparing=response_id)
            may_make_way = [owner for owner in usage if owner not in rivals]
            while sum(self._usage().values()) > room:
                self._evict_oldest(may_make_way, sparing=response_id)

    def delete(self, client_id: str, response_id: str) -> bool:
        """Delete a response, and return whether there was one."""
        with transaction(self._database, "IMMEDIATE"):
            if self.find(client_id, response_id) is None:
                return False
            self._hide(client_id, response_id)
        empty_log(self._database)
        return True

    def expire(self) -> None:
        query = "SELECT owner, id FROM responses WHERE NOT is_hidden AND expires_at <= ?"
        with transaction(self._database, "IMMEDIATE"):
            expired = self._database.execute(query, (time.time(),)).fetchall()
            for client_id, response_id in expired:
                self._hide(client_id, response_id)
        empty_log(self._database)

    def _hide(self, client_id: str, response_id: str) -> None:
        """Hide a response, and delete the rows that nothing continues any more."""
        query = "UPDATE responses SET is_hidden = TRUE WHERE owner = ? AND id = ?"
        self._database.execute(query, (client_id, response_id))
        while row := self._database.execute(
            "SELECT parent FROM responses WHERE owner = :owner AND id = :id AND is_hidden "
            "AND NOT EXISTS (SELECT 1 FROM responses WHERE owner = :owner AND parent = :id)",
            {"owner": client_id, "id": response_id},
        ).fetchone():
            self._database.execute(
                "DELETE FROM responses WHERE owner = ? AND id = ?", (client_id, response_id)
            )
            response_id = row[0]

    def _usage(self) -> dict[str, int]:
        """Return the bytes that each client has stored."""
        return dict(self._database.execute("SELECT owner, size FROM usage"))

    def _evict_oldest(self, client_ids: list[str], *, sparing: str) -> None:
        """Hide the response of these clients that is next to expire, or raise `NoRoomError`."""
        query = (
            "SELECT expires_at, owner, id FROM responses "
            "WHERE owner = ? AND NOT is_hidden AND id != ? ORDER BY expires_at LIMIT 1"
        )
        candidates = []
        for client_id in client_ids:
            candidates += self._database.execute(query, (client_id, sparing)).fetchall()
        if not candidates:
            raise NoRoomError
        _, client_id, response_id = min(candidates)
        self._hide(client_id, response_id)

    def _has_row(self, client_id: str, response_id: str) -> bool:
        query = "SELECT count(*) FROM responses WHERE owner = ? AND id = ?"
        return number(self._database, query, client_id, response_id) > 0
