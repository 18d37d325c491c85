"""Cached blocks and snapshots as files in one folder, which several servers may share.

A file is named by the SHA-256 of all that its content depends on. It holds that name, the content,
and a CRC-32 of both. Nothing is ever flushed: what a crash leaves incomplete fails that check.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import stat
import tempfile
import time
import zlib
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from backends.contract.errors import StartupError
from scheduler.cache.manager import CacheKey

log = logging.getLogger("tidemill.model")

# Raise it when a file's form changes, or that of a block or a state in memory.
VERSION = 1
_MAGIC = b"tidemill-kv " + VERSION.to_bytes(4, "little")
_HEADER_BYTES, _CHECK_BYTES = len(_MAGIC) + 32, 4
# The folder is measured again after writing this share of its limit, and trimmed by as much.
_SLACK = 1 / 16


class CacheFiles:
    """Any thread may read, and one may write."""

    def __init__(self, parent: str, limit: int, scope: str, sizes: Mapping[str, int]) -> None:
        """`scope` names the weights, the arithmetic and the layout."""
        # A folder of our own, so that trimming it can remove nothing else.
        self.folder = Path(parent).expanduser() / "tidemill-kv"
        self._limit, self._scope, self._sizes = limit, scope.encode(), sizes
        # What may be written before the folder is measured again.
        self._room = 0
        try:
            self._make_folder()
            self._trim(0)
        except OSError as error:
            raise StartupError(f"cannot use {parent} as kv_cache_dir: {error.strerror}") from error
        self.written_bytes = self.errors = 0
        self._is_failing = False

    def has(self, key: CacheKey) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: CacheKey) -> memoryview | None:
        path, size = self._path(key), _HEADER_BYTES + self._sizes[key.group]
        try:
            with open(path, "rb") as file:
                stored = memoryview(file.read(size + _CHECK_BYTES + 1))
            if stored[:_HEADER_BYTES] == _header(path) and stored[size:] == _check(stored[:size]):
                return stored[_HEADER_BYTES:size]
            cause = "it is damaged"
        except FileNotFoundError:
            return None
        except OSError as error:
            cause = str(error.strerror)
        self.errors += 1
        log.warning("Dropping %s: %s", path, cause)
        _remove(path)
        return None

    def renew(self, key: CacheKey, rank: float) -> bool:
        try:
            os.utime(self._path(key), (rank, rank))
        except OSError:
            return False
        return True

    def write(self, key: CacheKey, content: bytes, rank: float) -> bool:
        size = _HEADER_BYTES + len(content) + _CHECK_BYTES
        try:
            if size > self._room and not self._trim(size, rank):
                return False
            self._write(self._path(key), content, rank)
        except OSError as error:
            self.errors += 1
            if not self._is_failing:
                log.warning("Cannot write to %s: %s", self.folder, error.strerror)
            self._is_failing = True
            return False
        self._is_failing, self._room = False, self._room - size
        self.written_bytes += size
        return True

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        found = self.folder.lstat()
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            raise OSError(errno.EPERM, f"{self.folder} is not a folder of this user's")
        if stat.S_IMODE(found.st_mode) != 0o700:
            self.folder.chmod(0o700)

    def _write(self, path: str, content: bytes, rank: float) -> None:
        # Someone may have cleared the cache by removing the folder, or one above it.
        self._make_folder()
        handle, draft = tempfile.mkstemp(".part", dir=self.folder)
        try:
            with open(handle, "wb") as file:
                file.writelines((header := _header(path), content, _check(header, content)))
            os.utime(draft, (rank, rank))
            os.replace(draft, path)
        except OSError:
            _remove(draft)
            raise

    def _trim(self, needed: int, rank: float | None = None) -> bool:
        """Make room by removing files of a lower rank. Other servers write too, so look again."""
        files = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    found = entry.stat()
                    files.append((found.st_mtime, found.st_size, entry.path))
        free, slack = self._limit - sum(size for _, size, _ in files), int(self._limit * _SLACK)
        for its_rank, size, path in sorted(files) if free < needed <= self._limit else ():
            if free >= needed + slack or (rank or time.time()) <= its_rank <= time.time():
                break
            _remove(path)
            free += size
        self._room = min(free, needed + slack)
        return free >= needed

    def _path(self, key: CacheKey) -> str:
        name = sha256(b"\0".join([_MAGIC, self._scope, key.group.encode(), key.digest])).hexdigest()
        return f"{self.folder}/{name}"


def _header(path: str) -> bytes:
    return _MAGIC + bytes.fromhex(os.path.basename(path))


def _check(*pieces: bytes | memoryview) -> bytes:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total.to_bytes(_CHECK_BYTES, "little")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
