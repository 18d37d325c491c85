"""Aligned, zeroed memory that costs nothing until it is touched."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from scheduler.arithmetic import round_up

_CHUNK_BYTES = 256 << 20
_ALIGNMENT = 64


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


class Arena:
    """Hands out memory in order, so that prefetching runs from one matrix on into the next.

    All of it lives until the arena is closed or dropped.
    """

    def __init__(self) -> None:
        self._chunks: list[mmap.mmap] = []
        self._used = 0

    def zeros(self, count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        size = count * np.dtype(dtype).itemsize
        if not self._chunks or self._used + size > len(self._chunks[-1]):
            self._chunks.append(_map(max(size, _CHUNK_BYTES)))
            self._used = 0
        start = self._used
        self._used += round_up(size, _ALIGNMENT)
        return np.frombuffer(self._chunks[-1], dtype, count, start)

    def reserve(self, size: int) -> int:
        """Return the address of a new buffer of zeros."""
        return address(self.zeros(size))

    def keep(self, content: bytes) -> int:
        """Copy `content` in and return its address."""
        copy = self.zeros(len(content))
        copy[:] = np.frombuffer(content, np.uint8)
        return address(copy)

    def close(self) -> None:
        """Give the pages back now, whoever still holds an array of them."""
        while self._chunks:
            self._chunks.pop().madvise(mmap.MADV_DONTNEED)


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages are Linux's, and optional.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
