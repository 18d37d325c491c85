"""What one rank may ask of the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Group:
    """This base is the group of a process that works alone."""

    rank: int = 0
    size: int = 1

    def sum(self, partial: Tensor) -> Tensor:
        """Add up all ranks' tensors, in place."""
        return partial

    def least(self, value: int) -> int:
        return value


ALONE = Group()
