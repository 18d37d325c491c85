"""Where rows lie in a program's memory, and how many there are in each run."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import address
from backends.cpu.kernels import batch
from backends.cpu.kernels.formats import WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.rowset import table_length
from backends.cpu.program import ONE_TASK, Buffer, Program
from backends.cpu.weights import row_stride


@dataclass(frozen=True)
class RowSet:
    """The table of `kernels.rowset`, which tells kernels how many rows a result has in this run.

    It has `copies` rows for each one that is counted at the address `units`.
    """

    table: Buffer
    capacity: int
    units: int
    copies: int = 1

    @property
    def address(self) -> int:
        return self.table.address

    def expanded(self, program: Program, copies: int, matrices: int) -> RowSet:
        """Return a row set for copies of each row, dispatched among `matrices` experts."""
        capacity = self.capacity * copies
        table = program.buffer(8 * table_length(capacity, matrices), reusable=False)
        return RowSet(table, capacity, self.units, self.copies * copies)


class CountedRows:
    """A row set whose size Python sets before each run."""

    def __init__(self, program: Program, capacity: int) -> None:
        self._table = program.arena.zeros(table_length(capacity), np.int64)
        self.rowset = RowSet(Buffer(address(self._table)), capacity, address(self._table))

    def record_grouping(self, program: Program, isa: Isa) -> None:
        """Record the kernel that groups the rows. It must come before any that reads them."""
        rowset = self.rowset
        arguments = batch.GroupArguments(self.rowset.address)
        program.call(
            batch.group_rows, Variant(isa), arguments, rowset.units, ONE_TASK, writes=[rowset.table]
        )

    def resize(self, count: int) -> None:
        if count > self.rowset.capacity:
            raise ValueError(f"{count} rows do not fit buffers for {self.rowset.capacity}")
        self._table[0] = count


def fixed_rowset(program: Program, isa: Isa, count: int) -> RowSet:
    """Return a row set that has `count` rows in every run of the program."""
    rows = CountedRows(program, count)
    rows.resize(count)
    rows.record_grouping(program, isa)
    return rows.rowset


@dataclass(eq=False)
class Rows:
    """An op's result, in float32. With `source_rows`, it is those rows of the buffer, uncopied."""

    buffer: Buffer
    width: int
    rowset: RowSet
    source_rows: Buffer | None = None
    # The same rows as each kind of matmul reads them, by its format and its number of heads.
    packed: dict[tuple[WeightFormat, int], Buffer] = field(default_factory=dict)

    @property
    def address(self) -> int:
        return self.buffer.address

    @property
    def stride(self) -> int:
        return row_stride(self.width)

    def as_array(self) -> NDArray[np.float32]:
        """Return a view of the buffer as [capacity, width], valid while its arena is open."""
        capacity = self.rowset.capacity
        memory = (ctypes.c_float * (capacity * self.stride // 4)).from_address(self.address)
        return np.asarray(memory).reshape(capacity, -1)[:, : self.width]

    @property
    def order(self) -> int:
        """The address of `source_rows`, or 0."""
        return self.source_rows.address if self.source_rows else 0

    @property
    def buffers(self) -> list[Buffer]:
        """All the buffers that a kernel reads to find these rows."""
        buffers = [self.buffer, self.rowset.table]
        return [*buffers, self.source_rows] if self.source_rows else buffers
