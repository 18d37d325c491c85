"""Reads weights from files that stay open, so that all readers see the same ones.

Nothing is mapped: a mapped file that is cut short, as by `cp`, kills the process with SIGBUS."""

from __future__ import annotations

import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError


class FileChangedError(StartupError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed while the model was loading; load it again")


class OpenFile:
    """Gives the bytes that the file had when it was opened, or raises `FileChangedError`.

    It closes with its last tensor, since a CPU that takes over from a GPU reads them again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self._unreadable(error) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self.size = self._status.st_size

    @property
    def stamp(self) -> str:
        """What tells this state of this file from any other, without reading it."""
        status = self._status
        times = status.st_mtime_ns, status.st_ctime_ns
        return repr((os.path.realpath(self.path), status.st_dev, status.st_ino, self.size, times))

    @property
    def changed_at(self) -> float:
        return self._status.st_ctime

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Return bytes, which must lie within `self.size`. Any thread may read."""
        result = np.empty(size, np.uint8)
        done = 0
        try:
            while done < size:
                count = os.preadv(self._descriptor, [result[done:].data], offset + done)
                if not count:
                    raise FileChangedError(self.path)
                done += count
            self._check_unchanged()
        except OSError as error:
            raise self._unreadable(error) from error
        return result

    def read_pieces(self, offsets: list[int], size: int) -> NDArray[np.uint8]:
        """Return [piece, bytes] from places that lie far apart."""
        try:
            # Told of all at once, a disk fetches them side by side.
            if hasattr(os, "posix_fadvise"):
                for offset in offsets:
                    os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            pieces = [os.pread(self._descriptor, size, offset) for offset in offsets]
            self._check_unchanged()
        except OSError as error:
            raise self._unreadable(error) from error
        return np.frombuffer(b"".join(pieces), np.uint8).reshape(len(offsets), size)

    def _check_unchanged(self) -> None:
        then = self._status
        now = os.fstat(self._descriptor)
        was_written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
        # `cp -p` sets the time of modification back. Removing a file leaves its bytes alone.
        was_touched = now.st_ctime_ns != then.st_ctime_ns and now.st_nlink == then.st_nlink
        if was_written or was_touched:
            raise FileChangedError(self.path)

    def _unreadable(self, error: OSError) -> StartupError:
        return StartupError(f"cannot read {self.path}: {error.strerror}")


class OpenFiles:
    """Opens each path once."""

    def __init__(self) -> None:
        self._files: dict[Path, OpenFile] = {}

    def at(self, path: Path) -> OpenFile:
        if path not in self._files:
            self._files[path] = OpenFile(path)
        return self._files[path]
