"""Tells the kernels which of a step's rows have an adapter, and records their calls."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import address
from backends.cpu.kernels import low_rank
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.program import Buffer, Cost, Program
from backends.cpu.rows import Rows
from backends.runtime.adapted_rows import rows_by_adapter
from backends.weights.lora.factors import MAX_RANK, PackedAdapter
from scheduler.step import Slice

_SHRUNK_STRIDE = 4 * MAX_RANK
# The time of a row at a usual rank, for each column. It only sizes tasks.
_COLUMN_NS = 4


class AdapterBatch:
    """A step's rows that have an adapter. Kernels read each adapter where it lies."""

    def __init__(self, program: Program, isa: Isa, capacity: int) -> None:
        self._program = program
        self._variant = Variant(isa)
        fields = len(low_rank.AdaptedRow._fields)
        self._rows = program.arena.zeros(capacity * fields, np.int64).reshape(capacity, fields)
        # Two, so that one product can shrink while the last one still expands.
        buffers = [program.buffer(capacity * _SHRUNK_STRIDE, reusable=False) for _ in range(2)]
        self._shrunk = cycle(buffers)
        self._matrices: list[str] = []
        self._tables = WeakKeyDictionary[PackedAdapter, NDArray[np.int64]]()

    def record(self, matrix: str, source: Rows, output: Rows) -> None:
        """Record the calls that add each row's update of a matrix to its product."""
        shrunk = next(self._shrunk)
        self._call(low_rank.shrink, source, shrunk, read=source.buffer, written=shrunk)
        self._call(low_rank.expand, output, shrunk, read=shrunk, written=output.buffer)
        self._matrices.append(matrix)

    def load(self, step: list[Slice]) -> None:
        count = 0
        for adapter, rows in rows_by_adapter(step).items():
            own = self._rows[count : count + len(rows)]
            own[:, 0] = rows
            own[:, 1] = address(self._table_of(adapter))
            count += len(rows)
        self._program.adapted_rows[0] = count

    def _call(
        self,
        kernel: Callable[[Variant], Kernel],
        rows: Rows,
        shrunk: Buffer,
        *,
        read: Buffer,
        written: Buffer,
    ) -> None:
        count = address(self._program.adapted_rows)
        arguments = low_rank.LowRankArguments(
            units=count,
            adapted_rows=address(self._rows),
            matrix=len(self._matrices),
            rows=rows.address,
            stride=rows.stride,
            shrunk=shrunk.address,
            shrunk_stride=_SHRUNK_STRIDE,
        )
        cost = Cost(_COLUMN_NS * rows.width, low_rank.ROW_PARTS)
        self._program.call(
            kernel, self._variant, arguments, count, cost, reads=[read], writes=[written]
        )

    def _table_of(self, adapter: PackedAdapter) -> NDArray[np.int64]:
        """Return an adapter's `FactorsRecord` for each recorded matrix."""
        if adapter not in self._tables:
            start = address(adapter.memory)
            table = np.zeros((len(self._matrices), len(low_rank.FactorsRecord._fields)), np.int64)
            for number, matrix in enumerate(self._matrices):
                if factors := adapter.factors.get(matrix):
                    table[number] = low_rank.FactorsRecord(
                        factors.rank,
                        start + factors.scales,
                        start + factors.down,
                        start + factors.up,
                    )
            self._tables[adapter] = table
        return self._tables[adapter]
