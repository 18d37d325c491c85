"""The folder of an upload or a batch that is under way. Its lock says that a server has it."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path
from typing import BinaryIO


class Workspace:
    """A locked folder, or `BlockingIOError`. The system frees the lock when a server dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.id = folder.name
        folder.mkdir(0o700, exist_ok=True)
        self._descriptor: int | None = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise

    def private_file(self, name: str) -> Path:
        """Return the path of a file that only this user can read, making it if need be."""
        path = self.folder / name
        path.touch(0o600)
        return path

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def sync(file: BinaryIO) -> None:
    """Put a file's bytes on the disk, before a record says that they are there."""
    file.flush()
    os.fsync(file.fileno())
