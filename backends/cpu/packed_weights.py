"""A decoder's matrices in memory, which the runners before and after a reload share."""

from __future__ import annotations

from backends.cpu.arena import Arena
from backends.cpu.weights import PackedMatrix
from backends.runtime.holders import Holders
from backends.runtime.ledger import LEDGER


class PackedWeights:
    """Counts its holders: its maker, and each `hold` that succeeds. The last `close` frees it."""

    def __init__(self, arena: Arena, matrices: dict[str, PackedMatrix], size: int) -> None:
        self.matrices = matrices
        self._arena = arena
        self._holders = Holders()
        LEDGER.book(self, size, lambda: 0)

    def hold(self) -> bool:
        """Keep the weights in memory, or return False if they have been freed."""
        return self._holders.add()

    def close(self) -> None:
        if self._holders.remove():
            LEDGER.release(self)
            self._arena.close()
