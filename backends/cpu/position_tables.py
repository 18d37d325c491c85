"""Tables with a row for each position of the context, such as a rope's angles.

Angles are filled as sequences grow. A whole context's would cost a start much time and memory.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import Arena, address
from backends.models.ops import QueryGrowth
from backends.models.rope import Rope
from backends.runtime.sequence_context import SequenceContext
from scheduler.arithmetic import round_up
from scheduler.step import Slice

_ROWS_AT_ONCE = 512


class PositionTables:
    def __init__(self, arena: Arena, context_length: int) -> None:
        self.context_length = context_length
        self._arena = arena
        self._angles: dict[Rope, NDArray[np.float32]] = {}
        self._growths: dict[QueryGrowth, int] = {}
        self._filled = 0

    def of_rope(self, rope: Rope) -> int:
        """Return the address of its angles. All tables must be asked for before the first step."""
        rope = rope.for_context(self.context_length)
        if rope not in self._angles:
            values = self._arena.zeros(self.context_length * rope.width, np.float32)
            self._angles[rope] = values.reshape(self.context_length, rope.width)
        return address(self._angles[rope])

    def of_growth(self, growth: QueryGrowth) -> int:
        if growth not in self._growths:
            self._growths[growth] = self._arena.keep(growth.table(self.context_length).tobytes())
        return self._growths[growth]

    def fill_for(self, step: list[Slice]) -> None:
        needed = max(map(_rope_end, step), default=0)
        end = min(round_up(needed, _ROWS_AT_ONCE), self.context_length)
        for start in range(self._filled, end, _ROWS_AT_ONCE):
            positions = np.arange(start, min(start + _ROWS_AT_ONCE, end))
            for rope, table in self._angles.items():
                table[positions] = rope.rows(positions[:, None])
        self._filled = max(self._filled, end)


def _rope_end(slice_: Slice) -> int:
    """Return the end of a slice's positions in a rope, which pictures may have shifted."""
    context: SequenceContext = slice_.context
    shift = context.media.position_offset if context.media else 0
    return slice_.end + max(shift, 0)
