"""A decoder's matrices in memory, which the runners before and after a reload share."""

from __future__ import annotations

import threading

from backends.cpu.arena import Arena
from backends.cpu.weights import PackedMatrix
from backends.runtime.ledger import LEDGER


class PackedWeights:
    """Counts its holders: its maker, and each `hold` that succeeds. The last `close` frees it."""

    def __init__(self, arena: Arena, matrices: dict[str, PackedMatrix], size: int) -> None:
        self.matrices = matrices
        self._arena = arena
        self._holders = 1
        self._lock = threading.Lock()
        LEDGER.book(self, size, lambda: 0)

    def hold(self) -> bool:
        """Keep the weights in memory, or return False if they have been freed."""
        with self._lock:
            if not self._holders:
                return False
            self._holders += 1
            return True

    def close(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
        LEDGER.release(self)
        self._arena.close()
