"""Loads stored tensors into the memory and layout that the kernels read."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.formats import BLOCK, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.pairs import SMALLEST
from backends.cpu.precision import Precision
from backends.cpu.repack import repack
from backends.weights.tensors import Bytes, StoredTensor

_BYTES_AT_ONCE = 1 << 19


def row_stride(width: int) -> int:
    """Bytes of a float32 row. Rows are padded with zeros to whole blocks, and so whole panels."""
    return 4 * -(-width // BLOCK) * BLOCK


@dataclass(frozen=True)
class PackedMatrix:
    layout: WeightFormat
    address: int
    outputs: int
    inputs: int
    panels: int
    panel_bytes: int
    blocks: int
    bias: int | None


class WeightLoader:
    def __init__(self, isa: Isa, precision: Precision, arena: Arena, pool: Executor) -> None:
        self._isa, self._arena, self._pool = isa, arena, pool
        self._precision = precision

    def vector(self, *tensors: StoredTensor, smallest: float = 0) -> int:
        """Their rows, one after another."""
        size = row_stride(width := tensors[0].shape[-1])
        rows = (row for tensor in tensors for row in tensor.floats().reshape(-1, width))
        kept = (np.where(np.abs(row) < smallest, np.float32(0), row) for row in rows)
        return self._arena.keep(b"".join(row.tobytes().ljust(size, b"\0") for row in kept))

    def matrix(
        self, stack: Sequence[StoredTensor], bias: StoredTensor | None = None
    ) -> PackedMatrix:
        layout = self._precision.layout(stack[0].format)
        outputs, inputs = stack[0].shape
        width, blocks = self._isa.panel_width, -(-inputs // BLOCK)
        panels = row_stride(outputs) // 4 // width
        panel_bytes = layout.column_bytes(blocks) * width
        memory = self._arena.zeros(len(stack) * panels * panel_bytes)
        targets = memory.reshape(len(stack), panels, -1, layout.span_bytes * width)
        for tensor, target in zip(stack, targets, strict=True):
            self._fill(target, tensor, layout)
        smallest = SMALLEST if layout.rounds_floats else 0
        offset = None if bias is None else self.vector(bias, smallest=smallest)
        return PackedMatrix(
            layout, address(memory), outputs, inputs, panels, panel_bytes, blocks, offset
        )

    def _fill(self, panels: Bytes, tensor: StoredTensor, layout: WeightFormat) -> None:
        width, step = self._isa.panel_width, max(1, _BYTES_AT_ONCE // panels[0].nbytes)
        read_rows = tensor.row_reader()

        def fill(first: int) -> None:
            source = read_rows(slice(first * width, (first + step) * width))
            repack(source, layout, self._isa, panels[first : first + step])

        list(self._pool.map(fill, range(0, len(panels), step)))
