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
from typing import NamedTuple

from backends.contract.errors import StartupError
from scheduler.cache.manager import CacheKey

log = logging.getLogger("tidemill.model")

# Raise it when a file's form changes, or that of a block or a state in memory.
VERSION = 1
_MAGIC = b"tidemill-kv " + VERSION.to_bytes(4, "little")
_HEADER_BYTES = len(_MAGIC) + sha256().digest_size
_CHECKSUM_BYTES = 4
# The folder is measured again after writing this share of its limit, and trimmed by as much.
_SLACK = 1 / 16


class _File(NamedTuple):
    rank: float
    size: int
    path: str


class CacheFiles:
    """The store behind `kv_cache_dir`. Any thread may read, and one may write.

    A file's rank is its time of modification.
    """

    def __init__(self, parent: str, limit: int, scope: str, sizes: Mapping[str, int]) -> None:
        """`scope` names the weights, arithmetic and layout. `sizes` has each group's item size."""
        # A folder of our own, so that trimming it can remove nothing else.
        self.folder = Path(parent).expanduser() / "tidemill-kv"
        self._limit = limit
        self._scope = scope.encode()
        self._sizes = sizes
        # What may be written before the folder is measured again.
        self._room = 0
        try:
            self._make_folder()
            self._trim(0)
        except OSError as error:
            raise StartupError(f"cannot use {parent} as kv_cache_dir: {error.strerror}") from error
        self.written_bytes = 0
        self.errors = 0
        self._is_failing = False

    def has(self, key: CacheKey) -> bool:
        return os.path.exists(self._path(key))

    def read(self, key: CacheKey) -> memoryview | None:
        path = self._path(key)
        content_end = _HEADER_BYTES + self._sizes[key.group]
        try:
            with open(path, "rb") as file:
                # One byte more, so that a file which is too long fails the check.
                stored = memoryview(file.read(content_end + _CHECKSUM_BYTES + 1))
            has_header = stored[:_HEADER_BYTES] == _header(path)
            if has_header and stored[content_end:] == _checksum(stored[:content_end]):
                return stored[_HEADER_BYTES:content_end]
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
        size = _HEADER_BYTES + len(content) + _CHECKSUM_BYTES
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
        self._is_failing = False
        self._room -= size
        self.written_bytes += size
        return True

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        status = self.folder.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EPERM, f"{self.folder} is not a folder of this user's")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.folder.chmod(0o700)

    def _write(self, path: str, content: bytes, rank: float) -> None:
        # Someone may have cleared the cache by removing the folder, or one above it.
        self._make_folder()
        header = _header(path)
        handle, temporary = tempfile.mkstemp(".part", dir=self.folder)
        try:
            with open(handle, "wb") as file:
                file.writelines([header, content, _checksum(header, content)])
            os.utime(temporary, (rank, rank))
            os.replace(temporary, path)
        except OSError:
            _remove(temporary)
            raise

    def _trim(self, needed: int, rank: float | None = None) -> bool:
        """Remove files of a lower rank until `needed` bytes fit. Return whether they do."""
        # Other servers write too, so the folder is measured anew.
        files = self._list_files()
        free = self._limit - sum(file.size for file in files)
        wanted = needed + int(self._limit * _SLACK)
        if free < needed <= self._limit:
            now = time.time()
            for file in sorted(files):
                # A rank in the future comes from a wrong clock, and protects nothing.
                outranks = (rank or now) <= file.rank <= now
                if free >= wanted or outranks:
                    break
                _remove(file.path)
                free += file.size
        self._room = min(free, wanted)
        return free >= needed

    def _list_files(self) -> list[_File]:
        files = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    files.append(_File(status.st_mtime, status.st_size, entry.path))
        return files

    def _path(self, key: CacheKey) -> str:
        name = sha256(b"\0".join([_MAGIC, self._scope, key.group.encode(), key.digest])).hexdigest()
        return f"{self.folder}/{name}"


def _header(path: str) -> bytes:
    return _MAGIC + bytes.fromhex(os.path.basename(path))


def _checksum(*parts: bytes | memoryview) -> bytes:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part, crc)
    return crc.to_bytes(_CHECKSUM_BYTES, "little")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
