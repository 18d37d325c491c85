"""The tables through which a step's slices reach the kernels, at addresses that never change."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from backends.cuda.attention_plan import SPARE_ENTRIES, AttentionShape, Integers, expand_counts
from backends.cuda.gpu import Gpu
from backends.cuda.kernels.attention import ITEM_FIELDS
from backends.cuda.media import MediaRows
from backends.models.rope import Rope
from scheduler.arithmetic import ceil_div, round_up
from scheduler.config import BLOCK_SIZE
from scheduler.step import NO_STATE, Slice

# Each column has a value for each row, but `runs` has one for each slice.
# These are the values of the rows that only pad a captured graph.
_PADDING = {
    "token": 0,
    "position": 0,
    "segment": 0,
    "angle_row": 0,
    "run_last": 0,
    "cross_slot": 0,
    "run": -1,
    "runs": -1,
}
_NO_TABLE = -1
_MOST_RUN_VALUES_FOR_A_ROW = 5

Line = TypeVar("Line")


@dataclass
class Plan:
    """The attention work of the layers with one `AttentionShape`."""

    # The number of work items, and where they start in `Batch.tables`.
    head: torch.Tensor
    entry_ends: torch.Tensor
    item_count: int = 0


class _Lines(Generic[Line]):
    """Names the lines of equal length at the start of the upload, on the host or on the GPU."""

    def __init__(self, lines: Iterable[Line], table_count: int, plan_count: int) -> None:
        remaining = iter(lines)
        self.columns = {name: next(remaining) for name in _PADDING}
        self.table_columns = [next(remaining) for _ in range(table_count)]
        self.plans = [(next(remaining), next(remaining)) for _ in range(plan_count)]


class Batch:
    """A step's description on the GPU. One upload fills it.

    Lists whose lengths vary follow each other in `tables`. For each cache group with blocks,
    `table_columns` tells where each row's block table starts there.
    """

    def __init__(
        self,
        gpu: Gpu,
        shapes: Collection[AttentionShape],
        ropes: Collection[Rope],
        *,
        context_length: int,
        max_rows: int,
        max_slices: int,
        table_count: int,
    ) -> None:
        self._gpu = gpu
        self.max_slices = max_slices
        self.media = MediaRows(gpu, ropes, context_length, max_rows)

        line_count = len(_PADDING) + table_count + 2 * len(shapes)
        # `entry_ends` has one value more than there are rows, and every line must be aligned.
        self._blank = np.zeros((line_count, round_up(max_rows + 1, 16)), np.int32)
        blank = _Lines(self._blank, table_count, len(shapes))
        for name, column in blank.columns.items():
            column[:] = _PADDING[name]
        for column in blank.table_columns:
            column[:] = _NO_TABLE

        table_values = table_count * max_slices * ceil_div(context_length, BLOCK_SIZE)
        item_values = len(shapes) * (max_rows + SPARE_ENTRIES) * ITEM_FIELDS.value
        run_values = max_rows * _MOST_RUN_VALUES_FOR_A_ROW
        size = self._blank.size + table_values + item_values + run_values
        self._memory = torch.zeros(size, dtype=torch.int32, device=gpu.device)

        lines_on_gpu = self._memory[: self._blank.size].view(self._blank.shape)
        on_gpu = _Lines(lines_on_gpu, table_count, len(shapes))
        self.columns = on_gpu.columns
        self.table_columns = on_gpu.table_columns
        self.plans = {
            shape: Plan(*lines) for shape, lines in zip(shapes, on_gpu.plans, strict=True)
        }
        self.tables = self._memory[self._blank.size :]
        self.rows = 0
        self.slices = 0
        # Grids may then depend on nothing but the number of rows.
        self.is_padded = False

    def load(self, step: list[Slice], padded: int = 0, tokens: Integers | None = None) -> None:
        """Upload a step, with `padded` rows if set. `tokens` stand in for those not yet sampled."""
        memory = self._blank.copy()
        host = _Lines(memory, len(self.table_columns), len(self.plans))
        columns = host.columns
        lists = _Lists()

        starts = np.array([slice_.start for slice_ in step], np.int64)
        ends = np.array([slice_.end for slice_ in step], np.int64)
        slice_of_row, offsets = expand_counts(ends - starts)
        positions = starts[slice_of_row] + offsets
        rows = len(positions)
        self.rows = padded or rows
        self.is_padded = bool(padded)
        self.slices = min(padded, self.max_slices) or len(step)

        if tokens is None:
            known = b"".join([slice_.tokens[slice_.start : slice_.end] for slice_ in step])
            columns["token"][:rows] = np.frombuffer(known, np.int32)
        else:
            columns["token"][:rows] = tokens
        columns["position"][:rows] = positions
        columns["angle_row"][:rows] = positions
        columns["run_last"][:rows] = positions
        self.media.load(step, columns)
        second_segments = [slice_.context.second_segment or slice_.end for slice_ in step]
        columns["segment"][:rows] = positions >= np.array(second_segments, np.int64)[slice_of_row]

        sources = [slice_.context.cross_source for slice_ in step]
        if any(sources):
            columns["cross_slot"][:rows] = np.array([source.slot for source in sources])[
                slice_of_row
            ]

        table_starts = []
        for index, column in enumerate(host.table_columns):
            table_starts.append(lists.add_each([slice_.block_tables[index] for slice_ in step]))
            column[:rows] = table_starts[index][slice_of_row]
        if step and step[0].states:
            run_starts = lists.add_runs(step)
            columns["runs"][: len(step)] = run_starts
            columns["run"][:rows] = run_starts[slice_of_row]

        for (shape, plan), (head, entry_ends) in zip(self.plans.items(), host.plans, strict=True):
            tables = table_starts[shape.table_index]
            items, entries = shape.plan(
                starts, ends, tables, self._gpu.programs, columns["run_last"]
            )
            plan.item_count = len(items)
            head[0] = len(items)
            head[1] = lists.add(items)
            entry_ends[1 : rows + 1] = np.cumsum(entries)
            entry_ends[rows + 1 :] = entry_ends[rows]

        values = np.concatenate([memory, *lists.parts], None, dtype=np.int32)
        self._memory[: len(values)] = self._gpu.upload(values)


class _Lists:
    """Collects the content of `Batch.tables`. Each method returns where its values start."""

    def __init__(self) -> None:
        self.parts: list[NDArray[Any]] = []
        self._size = 0

    def add(self, values: NDArray[Any]) -> int:
        start = self._size
        self.parts.append(values)
        self._size += values.size
        return start

    def add_each(self, tables: list[array[int]]) -> Integers:
        lengths = np.array([len(table) for table in tables], np.int64)
        start = self.add(np.frombuffer(b"".join(tables), np.int32))
        return start + np.cumsum(lengths) - lengths

    def add_runs(self, step: list[Slice]) -> Integers:
        """Add each slice's states as `kernels.recurrence` reads them."""
        values: list[int] = []
        offsets = []
        first_row = 0
        for slice_ in step:
            (start, source), *stops = slice_.states
            offsets.append(len(values))
            # On the GPU, the first slot is `NO_STATE`.
            values += first_row, source - NO_STATE, len(stops)
            for position, slot in stops:
                values += first_row + position - start, slot - NO_STATE
            first_row += slice_.end - start
        return np.array(offsets, np.int64) + self.add(np.array(values))
