"""The tables through which a step's slices reach the kernels, at addresses that never change."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from backends.cuda.gpu import Gpu
from backends.cuda.kernels.attention import SHARE_FIELDS
from backends.cuda.media import MediaRows
from backends.cuda.shares import SPARE_ENTRIES, Integers, Sharing, each_of
from backends.models.rope import Rope
from backends.runtime.sizing import BLOCK_SIZE
from scheduler.step import NO_STATE, Slice

# Each has a value for each row, but `runs` has one for each slice. With its value for padding.
_COLUMNS = {
    **dict.fromkeys(("token", "position", "segment", "angle_row"), 0),
    **dict.fromkeys(("table", "window_table", "run", "runs"), -1),
}
_MOST_RUN_VALUES_FOR_A_ROW = 5


@dataclass
class Plan:
    head: torch.Tensor
    entry_ends: torch.Tensor
    share_count: int = 0


class Batch:
    """One upload fills it. Lists whose lengths vary follow each other in `tables`."""

    def __init__(
        self,
        gpu: Gpu,
        sharings: Collection[Sharing],
        ropes: Collection[Rope],
        *,
        context_length: int,
        max_rows: int,
        max_slices: int,
    ) -> None:
        self._gpu, self.max_slices = gpu, max_slices
        self.media = MediaRows(gpu, ropes, context_length, max_rows)
        self._slides = any(each.slides for each in sharings)
        self._blank = np.zeros((len(_COLUMNS) + 2 * len(sharings), max_rows // 16 * 16 + 16), "i")
        self._blank[: len(_COLUMNS)] = np.array([*_COLUMNS.values()])[:, None]
        blocks = (1 + self._slides) * max_slices * -(-context_length // BLOCK_SIZE)
        shares = len(sharings) * (max_rows + SPARE_ENTRIES) * SHARE_FIELDS.value
        size = self._blank.size + blocks + shares + max_rows * _MOST_RUN_VALUES_FOR_A_ROW
        self._memory = torch.zeros(size, dtype=torch.int32, device=gpu.device)
        lines = iter(self._memory[: self._blank.size].view(self._blank.shape))
        self.columns = {name: next(lines) for name in _COLUMNS}
        self.plans = {each: Plan(next(lines), next(lines)) for each in sharings}
        self.tables = self._memory[self._blank.size :]
        self.rows = self.slices = 0
        # Grids may then depend on nothing but the number of rows.
        self.is_padded = False

    def load(self, step: list[Slice], padded: int = 0, tokens: Integers | None = None) -> None:
        """`tokens` take the place of those that the slices do not have yet."""
        host, lists = self._blank.copy(), _Lists()
        columns, plans = dict(zip(_COLUMNS, host, strict=False)), iter(host[len(_COLUMNS) :])
        starts = np.array([each.start for each in step], np.int64)
        ends = np.array([each.end for each in step], np.int64)
        piece, index = each_of(ends - starts)
        rows, positions = len(piece), starts[piece] + index
        self.rows, self.is_padded = padded or rows, bool(padded)
        self.slices = min(padded, self.max_slices) or len(step)

        if tokens is None:
            known = b"".join([each.tokens[each.start : each.end] for each in step])
            columns["token"][:rows] = np.frombuffer(known, np.int32)
        else:
            columns["token"][:rows] = tokens
        columns["position"][:rows] = columns["angle_row"][:rows] = positions
        seconds = np.array([each.context.second_segment or each.end for each in step], np.int64)
        columns["segment"][:rows] = positions >= seconds[piece]
        self.media.load(step, columns["angle_row"])

        whole = window = lists.add_each([each.block_table for each in step])
        if self._slides:
            window = lists.add_each([each.window_table for each in step])
        columns["table"][:rows], columns["window_table"][:rows] = whole[piece], window[piece]
        if step and step[0].states:
            runs = lists.add_runs(step)
            columns["runs"][: len(step)], columns["run"][:rows] = runs, runs[piece]
        for sharing, plan in self.plans.items():
            tables, head, entry_ends = window if sharing.slides else whole, next(plans), next(plans)
            shares, entries = sharing.plan(starts, ends, tables, self._gpu.programs)
            head[:2] = plan.share_count, _ = len(shares), lists.add(shares)
            entry_ends[1 : rows + 1] = np.cumsum(entries)
            entry_ends[rows + 1 :] = entry_ends[rows]
        values = np.concatenate([host, *lists.parts], None, dtype=np.int32)
        self._memory[: len(values)] = self._gpu.upload(values)


class _Lists:
    """Each method returns where its values start."""

    def __init__(self) -> None:
        self.parts: list[NDArray[Any]] = []
        self._size = 0

    def add(self, values: NDArray[Any]) -> int:
        self.parts.append(values)
        self._size += values.size
        return self._size - values.size

    def add_each(self, tables: list[Any]) -> Integers:
        lengths = np.array([*map(len, tables)], np.int64)
        return self.add(np.frombuffer(b"".join(tables), np.int32)) + np.cumsum(lengths) - lengths

    def add_runs(self, step: list[Slice]) -> Integers:
        """As `kernels.recurrence` reads them. On the device, the first slot is `NO_STATE`."""
        values, places, row = list[int](), [], 0
        for piece in step:
            (start, source), *stops = piece.states
            places.append(len(values))
            values += row, source - NO_STATE, len(stops)
            for position, slot in stops:
                values += row + position - start, slot - NO_STATE
            row += piece.end - start
        return np.array(places, np.int64) + self.add(np.array(values))
