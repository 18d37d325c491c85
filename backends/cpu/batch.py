"""The tables through which a step's slices reach the kernels."""

from __future__ import annotations

from array import array

import numpy as np

from backends.cpu.arena import address
from backends.cpu.divisions import Divisions
from backends.cpu.kernels import batch as kernels
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.memory import to_bytes
from backends.cpu.program import ONE_TASK, Program
from backends.cpu.rows import CountedRows
from backends.cpu.runs import Runs
from backends.runtime.sequence_context import SequenceContext
from backends.vision.features import Media
from scheduler.arithmetic import ceil_div
from scheduler.step import Slice


def _address_of(values: array[int]) -> int:
    return values.buffer_info()[0]


class _MediaTables:
    """A prompt's media as the kernels read them. It owns the memory that its record points to."""

    def __init__(self, media: Media, prompt_length: int) -> None:
        self._features = np.zeros(prompt_length, np.int64)
        for tile in media.features:
            offsets = np.arange(len(tile.positions)) * tile.values[0].nbytes
            self._features[list(tile.positions)] = address(tile.values) + offsets
        self._run_lasts = np.arange(prompt_length, dtype=np.int64)
        for run in media.whole_runs:
            self._run_lasts[run.start : run.stop] = run[-1]
        record = kernels.MediaRecord(
            prompt_length=prompt_length,
            features=address(self._features),
            angles=0 if media.angles is None else address(media.angles),
            position_offset=media.position_offset,
            run_lasts=address(self._run_lasts),
            stand_in=-1 if media.stand_in is None else media.stand_in,
        )
        self.record = np.frombuffer(to_bytes(record), np.int64)


class Batch(CountedRows):
    """The rows of a step. Making it records the kernel that expands slices into rows."""

    def __init__(
        self, program: Program, isa: Isa, capacity: int, threads: int, table_count: int
    ) -> None:
        super().__init__(program, capacity)
        # The addresses of all slices' block tables.
        self._tables = program.arena.zeros(capacity * table_count, np.int64)
        self._tables_address = address(self._tables)
        self._slices = program.arena.zeros(capacity * len(kernels.SliceRecord._fields), np.int64)
        self._media: dict[SequenceContext, _MediaTables] = {}
        self.runs = Runs(program.arena, capacity)
        self.divisions = Divisions(program.arena, isa, threads)
        self.rows = program.buffer(capacity * kernels.ROW_BYTES, reusable=False)
        self.sections = program.buffer(capacity * kernels.SECTION_BYTES, reusable=False)
        arguments = kernels.ExpandArguments(
            self.rowset.address, address(self._slices), self.rows.address, self.sections.address
        )
        program.call(
            kernels.expand,
            Variant(isa),
            arguments,
            self.rowset.units,
            ONE_TASK,
            writes=[self.rowset.table, self.rows, self.sections],
        )

    def load(self, step: list[Slice]) -> int:
        """Fill the tables for a step, and return its number of rows."""
        fields: list[int] = []
        tables: list[int] = []
        rows = 0
        sections = 0
        for slice_ in step:
            fields += kernels.SliceRecord(
                tokens=_address_of(slice_.tokens),
                start=slice_.start,
                end=slice_.end,
                block_tables=self._tables_address + len(tables) * self._tables.itemsize,
                media=self._media_address(slice_),
                second_segment=slice_.context.second_segment or slice_.end,
            )
            tables += map(_address_of, slice_.block_tables)
            rows += slice_.end - slice_.start
            sections += ceil_div(slice_.end - slice_.start, kernels.SECTION_TOKENS)
        self.resize(rows)
        self._slices[: len(fields)] = fields
        self._tables[: len(tables)] = tables
        self.divisions.load(step, sections)
        if step and step[0].states:
            self.runs.load(step)
        return rows

    def release(self, context: SequenceContext) -> None:
        self._media.pop(context, None)

    def _media_address(self, slice_: Slice) -> int:
        """Return the address of the sequence's `MediaRecord`, or 0 if it has no media."""
        context: SequenceContext = slice_.context
        if context.media is None:
            return 0
        if context not in self._media:
            self._media[context] = _MediaTables(context.media, slice_.prompt_length)
        return address(self._media[context].record)
