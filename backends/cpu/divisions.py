"""How finely each step's attention is shared among the threads. No result depends on it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.attention import Division
from backends.cpu.kernels.batch import SECTION_TOKENS
from backends.cpu.kernels.isa import Isa
from backends.models.ops import Attention
from scheduler.arithmetic import ceil_div
from scheduler.step import Slice

# With fewer positions, one more wait for all threads costs more than idle threads do.
_DEEP = 1024


class _LayerShape(NamedTuple):
    """Layers that agree in these are divided alike."""

    kv_heads: int
    # The query heads that share a KV head.
    group: int
    may_stage: bool
    is_latent: bool


class Divisions:
    """Holds a `Division` for each shape of layer, and updates them for each step."""

    def __init__(self, arena: Arena, isa: Isa, threads: int) -> None:
        self._arena = arena
        self._tile_rows = isa.attention_rows
        self.threads = threads
        self.enough_tasks = 2 * threads
        self._records: dict[_LayerShape, NDArray[np.int64]] = {}

    def leaves_idle(self, tasks: int) -> bool:
        """Return whether this number of equal tasks would leave threads idle for long."""
        return tasks < self.enough_tasks and tasks % self.threads > 0

    def may_stage(self, op: Attention) -> bool:
        """Return whether any step could run this layer's attention as separate stages."""
        can_be_deep = not op.window or op.window >= _DEEP
        return can_be_deep and self.leaves_idle(op.kv_heads)

    def address(self, op: Attention, field: str = "sections") -> int:
        """Return the address of a field of the layer's `Division`, by default the first."""
        group = op.heads // op.kv_heads
        shape = _LayerShape(op.kv_heads, group, self.may_stage(op), bool(op.latent_dim))
        if shape not in self._records:
            self._records[shape] = self._arena.zeros(len(Division._fields), np.int64)
        return address(self._records[shape]) + 8 * Division._fields.index(field)

    def load(self, step: list[Slice], sections: int) -> None:
        for shape, record in self._records.items():
            record[:] = self._divide(shape, step, sections)

    def _divide(self, shape: _LayerShape, step: list[Slice], sections: int) -> Division:
        """Divide by sections; if threads would idle, by parts; if they still would, by stages."""
        if not self.leaves_idle(sections * shape.kv_heads):
            return Division(sections, parts=1, whole_units=sections, staged_units=0)
        section_tokens = min(SECTION_TOKENS, max(slice_.end - slice_.start for slice_ in step))
        tiles = ceil_div(section_tokens * shape.group, self._tile_rows)
        # Each part lays the whole latent out again, so there are no more than the threads need.
        tasks = self.threads if shape.is_latent else self.enough_tasks
        parts = min(tiles, ceil_div(tasks, sections * shape.kv_heads))
        units = sections * parts
        is_deep = max(slice_.end for slice_ in step) >= _DEEP
        if shape.may_stage and is_deep and self.leaves_idle(units * shape.kv_heads):
            return Division(sections, parts, whole_units=0, staged_units=units)
        return Division(sections, parts, whole_units=units, staged_units=0)
