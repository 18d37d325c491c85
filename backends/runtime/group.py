"""The collective operations of tensor-parallel ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Group:
    """A process that works alone. `DistributedGroup` is the subclass for several."""

    rank: int = 0
    size: int = 1

    def sum(self, partial: Tensor) -> Tensor:
        """Add up all ranks' tensors, in place."""
        return partial

    def least(self, value: int) -> int:
        """Return the smallest of all ranks' values."""
        return value


ALONE = Group()
