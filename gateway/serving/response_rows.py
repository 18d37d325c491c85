"""The SQLite file of stored responses. Any number of servers may have it open.

A row has only its own turn's input, and names the response that it continues. A response that is
deleted or has expired is hidden at once, and its row goes when no other row continues it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

APPLICATION_ID = 0x74696472
VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE responses (
    owner TEXT NOT NULL, id TEXT NOT NULL, parent TEXT, stored_at REAL NOT NULL,
    is_hidden INTEGER NOT NULL, size INTEGER NOT NULL, input BLOB NOT NULL, response BLOB NOT NULL,
    PRIMARY KEY (owner, id)
);
CREATE INDEX by_parent ON responses (owner, parent);
CREATE INDEX by_age ON responses (stored_at) WHERE NOT is_hidden;
CREATE INDEX by_owner_and_age ON responses (owner, stored_at) WHERE NOT is_hidden;
CREATE TABLE usage (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE TRIGGER added AFTER INSERT ON responses BEGIN
    INSERT INTO usage VALUES (new.owner, new.size)
    ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER removed AFTER DELETE ON responses BEGIN
    UPDATE usage SET size = size - old.size WHERE owner = old.owner;
END;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""
# What a row takes beside its texts.
_OVERHEAD_BYTES = 512
# How long to wait for another server's transaction.
_BUSY_SECONDS = 10


@dataclass(frozen=True)
class Turn:
    # A JSON list of the input items that this turn added.
    input: bytes
    # The response object, as JSON.
    response: bytes

    @property
    def size(self) -> int:
        return len(self.input) + len(self.response)


class NoRoomError(Exception):
    pass


class ParentGoneError(Exception):
    pass


class ResponseRows:
    """For one thread at a time. Any method may raise `sqlite3.Error`."""

    def __init__(self, path: Path, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        # It holds prompts, so it is made private before SQLite can make it otherwise.
        with contextlib.suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        self._database = sqlite3.connect(
            path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            with _locked(path.parent):
                self._prepare()
        except BaseException:
            self._database.close()
            raise

    def close(self) -> None:
        self._database.close()

    def find(self, owner: str, name: str) -> Turn | None:
        row = self._database.execute(
            "SELECT input, response FROM responses "
            "WHERE owner = ? AND id = ? AND NOT is_hidden AND stored_at > ?",
            (owner, name, time.time() - self._keep_seconds),
        ).fetchone()
        return Turn(*row) if row else None

    def conversation(self, owner: str, name: str) -> list[Turn]:
        """The turns up to this response, oldest first. Empty if there is no such response."""
        turns = []
        with self._transaction("DEFERRED"):
            parent = name if self.find(owner, name) else None
            while parent is not None:
                query = "SELECT parent, input, response FROM responses WHERE owner = ? AND id = ?"
                parent, *texts = self._database.execute(query, (owner, parent)).fetchone()
                turns.append(Turn(*texts))
        return turns[::-1]

    def add(
        self, owner: str, name: str, parent: str | None, turn: Turn, *, room: int, is_shared: bool
    ) -> None:
        """The owner's oldest responses make way, but only if that makes enough room. If the `room`
        `is_shared`, an owner may use at most half of what the others leave."""
        size = turn.size + _OVERHEAD_BYTES
        with self._transaction("IMMEDIATE"):
            if parent is not None and not self._has_row(owner, parent):
                raise ParentGoneError
            self._database.execute(
                "INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?, FALSE, ?, ?, ?)",
                (owner, name, parent, time.time(), size, turn.input, turn.response),
            )
            query = "SELECT total(size) FROM usage WHERE owner != ?"
            allowed = room - self._value(query, owner)
            if is_shared:
                allowed //= 2
            while self._value("SELECT size FROM usage WHERE owner = ?", owner) > allowed:
                oldest = self._database.execute(
                    "SELECT id FROM responses WHERE owner = ? AND NOT is_hidden AND id != ? "
                    "ORDER BY stored_at LIMIT 1",
                    (owner, name),
                ).fetchone()
                if oldest is None:
                    raise NoRoomError
                self._hide(owner, oldest[0])

    def delete(self, owner: str, name: str) -> bool:
        """Tells whether there was such a response."""
        with self._transaction("IMMEDIATE"):
            if self.find(owner, name) is None:
                return False
            self._hide(owner, name)
        self._empty_log()
        return True

    def expire(self) -> None:
        query = "SELECT owner, id FROM responses WHERE NOT is_hidden AND stored_at <= ?"
        with self._transaction("IMMEDIATE"):
            expired = self._database.execute(query, (time.time() - self._keep_seconds,)).fetchall()
            for owner, name in expired:
                self._hide(owner, name)
        self._empty_log()

    def _prepare(self) -> None:
        if not self._value("SELECT count(*) FROM sqlite_master"):
            self._database.executescript(_SCHEMA)
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise sqlite3.DatabaseError("it belongs to another program")
        if (version := self._value("PRAGMA user_version")) != VERSION:
            raise sqlite3.DatabaseError(f"it has version {version}; this release reads {VERSION}")
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON"):
            self._database.execute(f"PRAGMA {pragma}")

    def _hide(self, owner: str, name: str) -> None:
        """Also deletes the rows that nothing continues any more."""
        query = "UPDATE responses SET is_hidden = TRUE WHERE owner = ? AND id = ?"
        self._database.execute(query, (owner, name))
        while found := self._database.execute(
            "SELECT parent FROM responses WHERE owner = :owner AND id = :id AND is_hidden "
            "AND NOT EXISTS (SELECT 1 FROM responses WHERE owner = :owner AND parent = :id)",
            {"owner": owner, "id": name},
        ).fetchone():
            self._database.execute(
                "DELETE FROM responses WHERE owner = ? AND id = ?", (owner, name)
            )
            name = found[0]

    def _empty_log(self) -> None:
        """The write-ahead log still has the text of deleted rows."""
        if self._value("PRAGMA wal_checkpoint(TRUNCATE)"):
            raise sqlite3.OperationalError("another program keeps its log from being emptied")

    def _has_row(self, owner: str, name: str) -> bool:
        query = "SELECT count(*) FROM responses WHERE owner = ? AND id = ?"
        return self._value(query, owner, name) > 0

    def _value(self, query: str, *parameters: str) -> int:
        return int(self._database.execute(query, parameters).fetchone()[0])

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        self._database.execute(f"BEGIN {kind}")
        with self._database:
            yield


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """SQLite does not wait for others when it makes a file's tables or turns its log on."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
