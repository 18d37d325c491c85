"""Writes an upload to the store as it arrives."""

from __future__ import annotations

from gateway.batches.records import StoredFile, new_id, now
from gateway.batches.store import BatchStore
from gateway.batches.workspace import sync


class Upload:
    """A file that nobody sees until `keep`. Its methods block, and `close` must follow."""

    def __init__(self, store: BatchStore, client_id: str) -> None:
        self._store = store
        self._client_id = client_id
        self._size = 0
        self._workspace = store.begin(client_id, new_id("file-"))
        try:
            self._path = self._workspace.private_file("content")
            self._file = self._path.open("wb")
        except OSError:
            store.abandon(self._workspace)
            raise

    def write(self, piece: bytes) -> None:
        self._file.write(piece)
        self._size += len(piece)

    def count(self) -> None:
        """Count what is written against the quota, so that uploads side by side cannot pass it."""
        self._store.reserve(self._client_id, self._workspace, self._size)

    def keep(self, filename: str, purpose: str, seconds: int) -> StoredFile:
        sync(self._file)
        created_at = now()
        file = StoredFile(
            id=self._workspace.id,
            client_id=self._client_id,
            filename=filename,
            purpose=purpose,
            size=self._size,
            created_at=created_at,
            expires_at=created_at + seconds,
        )
        self._store.add_file(file, self._workspace, self._path)
        return file

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            self._store.abandon(self._workspace)
