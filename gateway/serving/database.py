"""An SQLite file in the state folder. Any number of servers may have it open."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

# How long to wait for another server's transaction.
_BUSY_SECONDS = 10


def open_database(path: Path, schema: str, application_id: int, version: int) -> sqlite3.Connection:
    """Open the file, and give it the `schema` if it is new. Another version is refused."""
    # It holds clients' text, so it is made private before SQLite can make it otherwise.
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    database = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        with _locked(path.parent):
            _prepare(database, schema, application_id, version)
    except BaseException:
        database.close()
        raise
    return database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection, kind: str) -> Iterator[None]:
    database.execute(f"BEGIN {kind}")
    with database:
        yield


def empty_log(database: sqlite3.Connection) -> None:
    """Empty the write-ahead log, which still has the text of deleted rows."""
    deadline = time.monotonic() + _BUSY_SECONDS
    # SQLite does not wait for another server that is doing the same.
    while number(database, "PRAGMA wal_checkpoint(TRUNCATE)"):
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError("another program keeps its log from being emptied")
        time.sleep(0.01)


def number(database: sqlite3.Connection, query: str, *parameters: str) -> int:
    """Return the first value that a query gives."""
    return int(database.execute(query, parameters).fetchone()[0])


def _prepare(database: sqlite3.Connection, schema: str, application_id: int, version: int) -> None:
    if not number(database, "SELECT count(*) FROM sqlite_master"):
        marks = f"PRAGMA application_id = {application_id}; PRAGMA user_version = {version};"
        database.executescript(f"BEGIN; {schema} {marks} COMMIT;")
    if number(database, "PRAGMA application_id") != application_id:
        raise sqlite3.DatabaseError("it belongs to another program")
    found = number(database, "PRAGMA user_version")
    if found != version:
        raise sqlite3.DatabaseError(f"it has version {found}; this release reads {version}")
    for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "secure_delete = ON"):
        database.execute(f"PRAGMA {pragma}")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock out other servers. SQLite does not while it makes tables or turns its log on."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
