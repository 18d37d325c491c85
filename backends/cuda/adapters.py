"""Keeps adapters on the GPU, and adds their updates to the products of a step's rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from triton import cdiv

from backends.cuda.gpu import Gpu
from backends.cuda.kernels import low_rank
from backends.cuda.kernels.launch import launch
from backends.models.matrix import Matrix
from backends.runtime.adapted_rows import rows_by_adapter
from backends.weights.lora.factors import MAX_RANK, RANKS_AT_ONCE, PackedAdapter
from scheduler.step import Slice

_TILE = 256


def has_adapters(step: list[Slice]) -> bool:
    return any(slice_.context.adapter for slice_ in step)


@dataclass(frozen=True)
class _Copy:
    """An adapter on the device, with a record for each of the decoder's matrices."""

    memory: torch.Tensor
    table: torch.Tensor


class CudaAdapters:
    """An adapter is copied to the device by the first step that has it."""

    def __init__(self, gpu: Gpu, matrices: Iterable[str]) -> None:
        self._gpu = gpu
        self._numbers = {name: number for number, name in enumerate(matrices)}
        self._copies = WeakKeyDictionary[PackedAdapter, _Copy]()
        # Within `applied_to`: the step's adapters, and each adapted row with its adapter's table.
        self._in_step: list[PackedAdapter] = []
        self._rows = torch.empty(0)

    @contextmanager
    def applied_to(self, step: list[Slice]) -> Iterator[None]:
        """Have `add` act on this step's rows."""
        by_adapter = rows_by_adapter(step)
        pairs = []
        for adapter, rows in by_adapter.items():
            table = self._copy_of(adapter).table.data_ptr()
            pairs += [(row, table) for row in rows]
        self._rows = self._gpu.upload(np.array(pairs, np.int64))
        self._in_step = list(by_adapter)
        try:
            yield
        finally:
            self._in_step = []

    def add(self, parts: Sequence[Matrix], source: torch.Tensor, output: torch.Tensor) -> None:
        """Add the updates of some matrices to their products, which lie side by side."""
        first_column = 0
        for matrix in parts:
            factors = filter(None, (adapter.factors.get(matrix.name) for adapter in self._in_step))
            if rank := max((each.rank for each in factors), default=0):
                self._launch(matrix, rank, source, output, first_column)
            first_column += matrix.outputs

    def forget(self) -> None:
        """Give the copies' memory back. Those that are needed again are made again."""
        self._copies.clear()

    def _launch(
        self, matrix: Matrix, rank: int, source: torch.Tensor, output: torch.Tensor, column: int
    ) -> None:
        count = len(self._rows)
        number = self._numbers[matrix.name]
        shrunk = output.new_empty(count, MAX_RANK)
        launch(low_rank.shrink, count, rank // RANKS_AT_ONCE)(
            self._rows, number, source, shrunk, matrix.inputs, _TILE
        )
        launch(low_rank.expand, count, cdiv(matrix.outputs, _TILE))(
            self._rows, number, shrunk, output, output.stride(0), column, matrix.outputs, _TILE
        )

    def _copy_of(self, adapter: PackedAdapter) -> _Copy:
        if adapter not in self._copies:
            memory = torch.tensor(adapter.memory, device=self._gpu.device)
            table = np.zeros((len(self._numbers), low_rank.FIELDS.value), np.int64)
            for name, factors in adapter.factors.items():
                offsets = factors.scales, factors.down, factors.up
                addresses = (memory.data_ptr() + offset for offset in offsets)
                table[self._numbers[name]] = factors.rank, *addresses
            self._copies[adapter] = _Copy(memory, torch.tensor(table, device=self._gpu.device))
        return self._copies[adapter]
