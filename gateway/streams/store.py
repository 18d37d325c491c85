"""Keeps streams in SQLite. One thread writes, in batches, so the event loop never waits."""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import queue
import sqlite3
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

import orjson

from backends.contract.errors import StartupError
from gateway.serving.transcript import Resolution
from gateway.streams.stream import Origin, Stream

log = logging.getLogger("tidemill.streams")

APPLICATION_ID = 0x7469646D
VERSION = 3
_SCHEMA = f"""
BEGIN;
CREATE TABLE streams (
    owner TEXT, id TEXT, finished INTEGER, updated_at REAL, route TEXT, body BLOB, seed INTEGER,
    reply_id TEXT, created INTEGER, prompt_ids TEXT, fingerprint TEXT, PRIMARY KEY (owner, id)
);
CREATE TABLE events (
    owner TEXT, id TEXT, number INTEGER, data BLOB, PRIMARY KEY (owner, id, number),
    FOREIGN KEY (owner, id) REFERENCES streams ON DELETE CASCADE
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""
# Each event gets the JSON of its new tokens, as in `Stream.tokens`.
_TO_VERSION_2 = """
BEGIN;
ALTER TABLE events ADD COLUMN tokens TEXT;
PRAGMA user_version = 2;
COMMIT;
"""
# A stream gets a `Resolution` for each request. The identity of older streams covered too little to
# vouch for their tokens, so those are generated again, and checked against the events.
_TO_VERSION_3 = """
BEGIN;
ALTER TABLE streams ADD COLUMN resolutions TEXT;
UPDATE streams
SET resolutions = json_array(json_object('seed', seed, 'prompt_ids', json(prompt_ids)));
ALTER TABLE streams RENAME COLUMN fingerprint TO partial_identity;
UPDATE streams SET seed = NULL, prompt_ids = NULL;
UPDATE events SET tokens = NULL;
PRAGMA user_version = 3;
COMMIT;
"""
_ORIGIN = "route, body, reply_id, created, resolutions, partial_identity"
_SAVE_ORIGIN = f"""
INSERT INTO streams (owner, id, finished, updated_at, {_ORIGIN})
VALUES (?, ?, FALSE, ?, ?, ?, ?, ?, ?, NULL)
ON CONFLICT (owner, id) DO UPDATE SET resolutions = excluded.resolutions, partial_identity = NULL
"""
_PRAGMAS = ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON", "secure_delete = ON")
_SCRUB: _Statement = "PRAGMA wal_checkpoint(TRUNCATE)", ()
_BATCH_SECONDS = 0.05
_Statement: TypeAlias = tuple[str, tuple[Any, ...]]


def _origin(
    route: str, body: bytes, reply_id: str, created: int, resolutions: str, identity: str | None
) -> Origin:
    settled = [Resolution(**fields) for fields in json.loads(resolutions)]
    return Origin(route, body, reply_id, created, settled, identity)


class StreamStore:
    """The file of one server's streams. Its column `owner` holds a client's id."""

    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        # Why nothing is being stored any more, if so.
        self.failure: str | None = None
        try:
            with contextlib.ExitStack() as opened:
                # It holds prompts, so it is made private before SQLite can make it otherwise.
                lock = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
                opened.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._database = sqlite3.connect(self._path, check_same_thread=False)
                opened.callback(self._database.close)
                self._prepare()
                self._opened = opened.pop_all()
        except BlockingIOError as error:
            raise StartupError(f"{path} is in use by another server") from error
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot use {path} as the session database: {error}") from error
        self._work: queue.SimpleQueue[_Statement | Future[None] | None] = queue.SimpleQueue()
        self._urgent = threading.Event()
        self._writer = threading.Thread(target=self._write, name="tidemill-store", daemon=True)
        self._writer.start()

    def _prepare(self) -> None:
        def ask(query: str) -> Any:
            return self._database.execute(query).fetchone()[0]

        if not ask("SELECT count(*) FROM sqlite_master"):
            self._database.executescript(_SCHEMA)
        if ask("PRAGMA application_id") != APPLICATION_ID:
            raise sqlite3.DatabaseError("it belongs to another program")
        for older, upgrade in ((1, _TO_VERSION_2), (2, _TO_VERSION_3)):
            if ask("PRAGMA user_version") == older:
                self._database.executescript(upgrade)
        version = ask("PRAGMA user_version")
        if version != VERSION:
            raise sqlite3.DatabaseError(f"it has version {version}; this release reads {VERSION}")
        for pragma in _PRAGMAS:
            self._database.execute(f"PRAGMA {pragma}")

    def load(self) -> list[Stream]:
        """Read all streams. This must come before any write."""
        streams = {}
        try:
            query = f"SELECT owner, id, finished, updated_at, {_ORIGIN} FROM streams"
            for row in self._database.execute(f"{query} ORDER BY updated_at"):
                client_id, name, finished, updated_at, *fields = row
                origin = _origin(*fields)
                streams[client_id, name] = Stream(
                    client_id, name, origin, finished=bool(finished), updated_at=updated_at
                )
            query = "SELECT owner, id, data, tokens FROM events ORDER BY owner, id, number"
            for client_id, name, data, tokens in self._database.execute(query):
                streams[client_id, name].events.append(data)
                streams[client_id, name].tokens.extend(json.loads(tokens or "[]"))
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            raise StartupError(f"the session database {self._path} is damaged: {error}") from error
        return list(streams.values())

    def save_origin(self, stream: Stream) -> None:
        origin = stream.origin
        resolutions = orjson.dumps(origin.resolutions).decode()
        fields = origin.route, origin.body, origin.reply_id, origin.created, resolutions
        self._work.put((_SAVE_ORIGIN, (*stream.key, stream.updated_at, *fields)))

    def flush(self) -> Future[None]:
        """Return a future that is done once all so far is committed, or storing has failed."""
        committed = Future[None]()
        self._work.put(committed)
        self._urgent.set()
        return committed

    def update(self, stream: Stream, tokens: Sequence[int] = (), *, with_last_event: bool) -> None:
        if with_last_event:
            event = (*stream.key, len(stream.events) - 1, stream.events[-1], json.dumps(tokens))
            self._work.put(("INSERT INTO events VALUES (?, ?, ?, ?, ?)", event))
        update = "UPDATE streams SET finished = ?, updated_at = ? WHERE owner = ? AND id = ?"
        self._work.put((update, (stream.finished, stream.updated_at, *stream.key)))

    def delete(self, stream: Stream) -> None:
        self._work.put(("DELETE FROM streams WHERE owner = ? AND id = ?", stream.key))

    def scrub(self) -> None:
        """Empty the write-ahead log, which still has the text of deleted streams."""
        self._work.put(_SCRUB)

    def close(self) -> None:
        self._work.put(None)
        self._urgent.set()
        self._writer.join()
        self._opened.close()

    def _write(self) -> None:
        while True:
            batch = [self._work.get()]
            self._urgent.wait(_BATCH_SECONDS)
            self._urgent.clear()
            batch += [self._work.get() for _ in range(self._work.qsize())]
            if not self.failure:
                self._commit([item for item in batch if isinstance(item, tuple)])
            for item in batch:
                if isinstance(item, Future) and item.set_running_or_notify_cancel():
                    item.set_result(None)
            if None in batch:
                return

    def _commit(self, statements: list[_Statement]) -> None:
        try:
            with self._database:
                for statement in statements:
                    if statement is not _SCRUB:
                        self._database.execute(*statement)
            # No transaction may be open.
            if _SCRUB in statements:
                self._database.execute(*_SCRUB)
        except sqlite3.Error as error:
            self.failure = str(error)
            log.error("Streams are no longer stored in %s: %s", self._path, error)
