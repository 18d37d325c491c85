"""How finely each step's attention is shared among the threads. No result depends on it."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.attention import Division
from backends.cpu.kernels.batch import SPAN_TOKENS
from backends.cpu.kernels.isa import Isa
from backends.models.ops import Attention
from scheduler.step import Slice

# With fewer positions, two more waits for all threads cost more than idle threads do.
_DEEP = 1024


class Divisions:
    def __init__(self, arena: Arena, isa: Isa, threads: int) -> None:
        self._arena, self._tile_rows, self.threads = arena, isa.attention_rows, threads
        self.enough_tasks = 2 * threads
        self._records: dict[tuple[int, int, bool], NDArray[np.int64]] = {}

    def may_stage(self, op: Attention) -> bool:
        return self.leaves_idle(op.kv_heads) and (op.window or _DEEP) >= _DEEP

    def address(self, op: Attention, field: str = "spans") -> int:
        """Of a field of the layer's `Division`."""
        shape = op.kv_heads, op.heads // op.kv_heads, self.may_stage(op)
        if shape not in self._records:
            self._records[shape] = self._arena.zeros(len(Division._fields), np.int64)
        return address(self._records[shape]) + 8 * Division._fields.index(field)

    def load(self, step: list[Slice], spans: int) -> None:
        for (kv_heads, group, may_stage), record in self._records.items():
            parts, is_staged = 1, False
            if self.leaves_idle(spans * kv_heads):
                rows = min(SPAN_TOKENS, max(piece.end - piece.start for piece in step))
                parts = -(-rows * group // self._tile_rows)
                is_deep = max(piece.end for piece in step) >= _DEEP
                is_staged = may_stage and is_deep and self.leaves_idle(spans * parts * kv_heads)
            units = (0, spans * parts) if is_staged else (spans * parts, 0)
            record[:] = Division(spans, parts, *units)

    def leaves_idle(self, tasks: int) -> bool:
        return tasks < self.enough_tasks and tasks % self.threads > 0
