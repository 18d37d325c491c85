"""The tables through which a step's slices reach the kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from backends.cpu.arena import address
from backends.cpu.kernels import batch as kernels
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.memory import to_bytes
from backends.cpu.kernels.rowset import table_length
from backends.cpu.program import ONE_TASK, Buffer, Program
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice


@dataclass(frozen=True)
class RowSet:
    """See `kernels.rowset`. It has `copies` rows for each one counted at the address `units`."""

    table: Buffer
    capacity: int
    units: int
    copies: int = 1

    @property
    def address(self) -> int:
        return self.table.address

    def expanded(self, program: Program, copies: int, matrices: int) -> RowSet:
        capacity = self.capacity * copies
        table = program.buffer(8 * table_length(capacity, matrices), reusable=False)
        return RowSet(table, capacity, self.units, copies)


class CountedRows:
    """A row set whose size Python sets before each run."""

    def __init__(self, program: Program, capacity: int) -> None:
        self._table = program.arena.zeros(table_length(capacity), np.int64)
        self.rowset = RowSet(Buffer(address(self._table)), capacity, address(self._table))

    def resize(self, count: int) -> None:
        if count > self.rowset.capacity:
            raise ValueError(f"{count} rows do not fit buffers for {self.rowset.capacity}")
        self._table[0] = count


class Batch(CountedRows):
    def __init__(self, program: Program, isa: Isa, capacity: int) -> None:
        super().__init__(program, capacity)
        self._slices = program.arena.zeros(capacity * len(kernels.SliceRecord._fields), np.int64)
        self._span_count = program.arena.zeros(1, np.int64)
        self.span_count_address = address(self._span_count)
        self.rows = program.buffer(capacity * kernels.ROW_BYTES, reusable=False)
        self.spans = program.buffer(capacity * kernels.SPAN_BYTES, reusable=False)
        arguments = kernels.ExpandArguments(
            self.rowset.address, address(self._slices), self.rows.address, self.spans.address
        )
        program.call(
            kernels.expand,
            Variant(isa),
            arguments,
            self.rowset.units,
            ONE_TASK,
            writes=[self.rowset.table, self.rows, self.spans],
        )

    def load(self, step: list[Slice]) -> None:
        fields: list[int] = []
        rows = spans = 0
        for piece in step:
            tokens, table = piece.tokens.buffer_info()[0], piece.block_table.buffer_info()[0]
            fields += (tokens, piece.start, piece.end, table, _media_address(piece))
            rows += piece.end - piece.start
            spans += -((piece.start - piece.end) // kernels.SPAN_TOKENS)
        self.resize(rows)
        self._slices[: len(fields)] = fields
        self._span_count[0] = spans


def _media_address(piece: Slice) -> int:
    context: SequenceContext = piece.context
    if (media := context.media) is None:
        return 0
    if Batch not in context.runner_state:
        features = np.zeros(piece.prompt_length, np.int64)
        for each in media.features:
            offsets = np.arange(len(each.positions)) * each.values[0].nbytes
            features[list(each.positions)] = address(each.values) + offsets
        angles = 0 if media.angles is None else address(media.angles)
        record = kernels.MediaRecord(
            len(features), address(features), angles, media.position_offset
        )
        context.runner_state[Batch] = np.frombuffer(to_bytes(record), np.int64), features
    return address(context.runner_state[Batch][0])
