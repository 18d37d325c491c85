"""Files and batches in the state folder. Any number of servers may share them.

    index.db    the records, and the bytes that each client holds
    files/ID    a file's content
    work/ID/    what an upload or a batch has written so far

Whatever appears in those folders does so inside a transaction. So what has no record there is
left from a crash, and `sweep` removes it.
"""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from backends.contract.errors import NotFoundError, OverloadedError, RequestError
from gateway.batches.records import Batch, StoredFile, now
from gateway.batches.workspace import Workspace
from gateway.serving.database import empty_log, number, open_database, transaction
from scheduler.shares import share_of

APPLICATION_ID = 0x74696462
# It covers the folder's layout and the records too.
VERSION = 1
# A deleted file expires at 0. A batch has no expiry until it has ended.
_TABLES = """
CREATE TABLE files (
    id TEXT PRIMARY KEY, client_id TEXT NOT NULL, size INTEGER NOT NULL,
    expires_at INTEGER NOT NULL, purpose TEXT NOT NULL, record BLOB NOT NULL
);
CREATE TABLE batches (
    id TEXT PRIMARY KEY, client_id TEXT NOT NULL, size INTEGER NOT NULL,
    expires_at INTEGER, input_file_id TEXT NOT NULL, record BLOB NOT NULL
);
CREATE TABLE work (id TEXT PRIMARY KEY, client_id TEXT NOT NULL, size INTEGER NOT NULL);
CREATE TABLE usage (client_id TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE INDEX files_by_client ON files (client_id, id);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE INDEX batches_by_client ON batches (client_id, id);
CREATE INDEX batches_by_expiry ON batches (expires_at);
"""
_TRIGGERS = """
CREATE TRIGGER {table}_added AFTER INSERT ON {table} BEGIN
    INSERT INTO usage VALUES (new.client_id, new.size)
    ON CONFLICT (client_id) DO UPDATE SET size = size + new.size;
END;
CREATE TRIGGER {table}_resized AFTER UPDATE OF size ON {table} BEGIN
    UPDATE usage SET size = size + new.size - old.size WHERE client_id = old.client_id;
END;
CREATE TRIGGER {table}_removed AFTER DELETE ON {table} BEGIN
    UPDATE usage SET size = size - old.size WHERE client_id = old.client_id;
END;
"""
_SCHEMA = _TABLES + "".join(_TRIGGERS.format(table=name) for name in ("files", "batches", "work"))
# What a file or a batch takes beside its bytes, so that empty ones are not free.
_OVERHEAD_BYTES = 4096
# For each client. Every one holds a file descriptor.
_MOST_UNFINISHED = 64
_AFTER_ALL_IDS = "~"


class QuotaError(RequestError):
    """A client has no room for more. It is no 429, since waiting does not help."""


class BatchStore:
    """Its methods block, are for any thread, and may raise `OSError` or `sqlite3.Error`."""

    def __init__(
        self, folder: Path, room: int, keep_seconds: int, is_shared: Callable[[], bool]
    ) -> None:
        self.keep_seconds = keep_seconds
        self._room = room
        self._is_shared = is_shared
        self._files = folder / "files"
        self._work = folder / "work"
        for each in (folder, self._files, self._work):
            each.mkdir(0o700, exist_ok=True)
        self._lock = threading.RLock()
        self._database = open_database(folder / "index.db", _SCHEMA, APPLICATION_ID, VERSION)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    # Work under way

    def begin(self, client_id: str, work_id: str) -> Workspace:
        """Make the workspace of an upload or a batch. `abandon` or `release` must follow."""
        with self._writing():
            self._run("INSERT INTO work VALUES (?, ?, 0)", work_id, client_id)
            self._reserve(client_id, work_id, 0)
            return Workspace(self._work / work_id)

    def reserve(self, client_id: str, workspace: Workspace, size: int, promised: int = 0) -> None:
        """Count `size` bytes in all for a workspace, or raise `QuotaError`.

        The client may hold what it was `promised`, even if its share has become smaller.
        """
        with self._writing():
            self._reserve(client_id, workspace.id, size, promised)

    def abandon(self, workspace: Workspace) -> None:
        """Remove a workspace with all that is still in it."""
        try:
            shutil.rmtree(workspace.folder, ignore_errors=True)
            self._run("DELETE FROM work WHERE id = ?", workspace.id)
        finally:
            workspace.release()

    # Files

    def path_of(self, file_id: str) -> Path:
        """Return where a file's content is. The id must be a record's, never a client's text."""
        return self._files / file_id

    def add_file(self, file: StoredFile, workspace: Workspace, content: Path) -> None:
        with self._writing():
            self._run("DELETE FROM work WHERE id = ?", workspace.id)
            self._insert_file(file, content)

    def file(self, client_id: str, file_id: str) -> StoredFile:
        query = "SELECT record FROM files WHERE client_id = ? AND id = ? AND expires_at > ?"
        found = self._records(query, client_id, file_id, now())
        if not found:
            raise not_found("file", file_id)
        return StoredFile(**found[0])

    def files(
        self, client_id: str, after: str | None, count: int, purpose: str | None, order: str
    ) -> list[StoredFile]:
        page = "id > ? ORDER BY id" if order == "asc" else "id < ? ORDER BY id DESC"
        start = "" if order == "asc" else _AFTER_ALL_IDS
        query = (
            "SELECT record FROM files WHERE client_id = ? AND expires_at > ? "
            f"AND purpose = coalesce(?, purpose) AND {page} LIMIT ?"
        )
        found = self._records(query, client_id, now(), purpose, after or start, count)
        return [StoredFile(**record) for record in found]

    def delete_file(self, client_id: str, file_id: str) -> None:
        """Hide a file at once. Its content goes when no unfinished batch reads it."""
        with self._writing():
            self.file(client_id, file_id)
            self._run("UPDATE files SET expires_at = 0 WHERE id = ?", file_id)
        self.expire()

    # Batches

    def add_batch(self, batch: Batch, workspace: Workspace) -> None:
        unfinished = "SELECT count(*) FROM batches WHERE expires_at IS NULL AND client_id = ?"
        with self._writing():
            # It may have been deleted while its rows were checked.
            self.file(batch.client_id, batch.input_file_id)
            if number(self._database, unfinished, batch.client_id) >= _MOST_UNFINISHED:
                message = f"this key is at its limit of {_MOST_UNFINISHED} unfinished batches"
                raise OverloadedError(message, code="rate_limit_exceeded")
            query = "INSERT INTO batches VALUES (?, ?, 0, NULL, ?, '')"
            self._run(query, batch.id, batch.client_id, batch.input_file_id)
            batch.promised_bytes = self._quota(batch.client_id)
            self._save(batch)
            self._reserve(batch.client_id, workspace.id, batch.reserved_bytes)

    def batch(self, client_id: str, batch_id: str) -> Batch:
        query = (
            "SELECT record FROM batches WHERE client_id = ? AND id = ? "
            "AND (expires_at IS NULL OR expires_at > ?)"
        )
        found = self._records(query, client_id, batch_id, now())
        if not found:
            raise not_found("batch", batch_id)
        return Batch(**found[0])

    def batches(self, client_id: str, after: str | None, count: int) -> list[Batch]:
        query = (
            "SELECT record FROM batches WHERE client_id = ? AND id < ? "
            "AND (expires_at IS NULL OR expires_at > ?) ORDER BY id DESC LIMIT ?"
        )
        found = self._records(query, client_id, after or _AFTER_ALL_IDS, now(), count)
        return [Batch(**record) for record in found]

    def unfinished(self) -> list[Batch]:
        """Return all clients' batches that have not ended, oldest first."""
        query = "SELECT record FROM batches WHERE expires_at IS NULL ORDER BY id"
        return [Batch(**record) for record in self._records(query)]

    def claim(self, batch: Batch) -> Workspace | None:
        """Return a batch's workspace, unless a server has it or the batch has ended."""
        query = "SELECT 1 FROM batches WHERE id = ? AND expires_at IS NULL"
        with self._writing(), contextlib.suppress(BlockingIOError):
            if self._run(query, batch.id):
                return Workspace(self._work / batch.id)
        return None

    @contextlib.contextmanager
    def changing(self, client_id: str, batch_id: str) -> Iterator[Batch]:
        """Give a batch as it is now, and save it. No other server changes it meanwhile."""
        with self._writing():
            batch = self.batch(client_id, batch_id)
            yield batch
            self._save(batch)

    def add_results(self, workspace: Workspace, contents: Mapping[StoredFile, Path]) -> None:
        """Inside `changing`, turn a batch's work into files. Their room was counted before."""
        self._run("DELETE FROM work WHERE id = ?", workspace.id)
        for file, content in contents.items():
            self._insert_file(file, content)

    # Cleaning up

    def expire(self) -> None:
        """Remove what has been deleted or has expired."""
        unused = (
            "FROM files WHERE expires_at <= ? "
            "AND id NOT IN (SELECT input_file_id FROM batches WHERE expires_at IS NULL)"
        )
        moment = now()
        with self._writing():
            files = self._run(f"SELECT id {unused}", moment)
            batches = self._run("SELECT id FROM batches WHERE expires_at <= ?", moment)
            self._run(f"DELETE {unused}", moment)
            self._run("DELETE FROM batches WHERE expires_at <= ?", moment)
        for (file_id,) in files:
            self.path_of(file_id).unlink(missing_ok=True)
        if files or batches:
            with self._lock:
                empty_log(self._database)

    def sweep(self) -> None:
        """Remove what has expired, and what servers left behind when they died."""
        self.expire()
        with self._writing():
            known = {file_id for (file_id,) in self._run("SELECT id FROM files")}
            for path in self._files.glob("file-*"):
                if path.name not in known:
                    path.unlink(missing_ok=True)
            work = {work_id for (work_id,) in self._run("SELECT id FROM work")}
            work |= {path.name for path in self._work.iterdir() if path.is_dir()}
            for work_id in work - {batch.id for batch in self.unfinished()}:
                # A live server has it, or is just removing it.
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    self.abandon(Workspace(self._work / work_id))

    def _insert_file(self, file: StoredFile, content: Path) -> None:
        size = file.size + _OVERHEAD_BYTES
        values = (file.id, file.client_id, size, file.expires_at, file.purpose, orjson.dumps(file))
        self._run("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?)", *values)
        content.rename(self.path_of(file.id))

    def _save(self, batch: Batch) -> None:
        record = orjson.dumps(batch)
        expires_at = None
        if batch.has_ended:
            expires_at = batch.reached_at[batch.status] + self.keep_seconds
        query = "UPDATE batches SET size = ?, expires_at = ?, record = ? WHERE id = ?"
        self._run(query, len(record) + _OVERHEAD_BYTES, expires_at, record, batch.id)

    def _reserve(self, client_id: str, work_id: str, size: int, promised: int = 0) -> None:
        self._run("UPDATE work SET size = ? WHERE id = ?", size + _OVERHEAD_BYTES, work_id)
        held = number(self._database, "SELECT size FROM usage WHERE client_id = ?", client_id)
        allowed = self._quota(client_id, promised)
        if held > allowed:
            quota = f"{allowed} bytes (its share of file_total_bytes)"
            message = f"this key's files and batches would exceed {quota}; delete some files"
            raise QuotaError(message, code="storage_quota_exceeded")

    def _quota(self, client_id: str, promised: int = 0) -> int:
        query = "SELECT total(size) FROM usage WHERE client_id != ?"
        held_by_others = number(self._database, query, client_id)
        share = share_of(self._room, held_by_others, is_shared=self._is_shared())
        return max(0, share, min(promised, self._room - held_by_others))

    def _records(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        return [orjson.loads(record) for (record,) in self._run(query, *parameters)]

    def _run(self, query: str, *parameters: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, parameters).fetchall()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, transaction(self._database, "IMMEDIATE"):
            yield


def not_found(kind: str, given_id: str) -> NotFoundError:
    message = f"no {kind} has the id {given_id!r:.80}; it may have expired"
    return NotFoundError(message, code=f"{kind}_not_found")
