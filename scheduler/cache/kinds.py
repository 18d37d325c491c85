"""The ways in which a layer can keep what it has computed.

Layers of one kind form a cache group. A group has one pool of items, which are blocks or slots,
and an item holds the data of all the group's layers. The scheduler hands out the items' numbers,
and the runner owns the memory behind them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from scheduler.arithmetic import ceil_div


@dataclass(frozen=True)
class Paged:
    """Every position is kept, in blocks."""

    name: ClassVar[str] = "blocks"


@dataclass(frozen=True)
class Windowed:
    """Only the last `window` positions are kept, in blocks."""

    name: ClassVar[str] = "window"
    window: int

    def most_blocks(self, step_tokens: int, block_size: int) -> int:
        """Return the most blocks that one sequence holds at a time."""
        positions = self.window - 1 + step_tokens
        # The positions need not start at a block's edge.
        return ceil_div(positions, block_size) + 1


@dataclass(frozen=True)
class Recurrent:
    """One state of fixed size sums up all positions, in a slot."""

    name: ClassVar[str] = "states"


CacheKind: TypeAlias = Paged | Windowed | Recurrent

PAGED = Paged()
RECURRENT = Recurrent()
