"""Loads stored tensors onto the device. Floats take the compute type; quantised ones stay so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from backends.cuda.layouts import LAYOUTS, Layout
from backends.cuda.repack import repack
from backends.models import matrix as stored
from backends.weights.grids import plain_rows
from backends.weights.tensors import StoredTensor
from scheduler.arithmetic import round_up

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VALUES_AT_ONCE = 1 << 26


def device_bytes(tensor: StoredTensor, dtype: torch.dtype) -> int:
    """Return the memory that a tensor takes on the device."""
    layout = LAYOUTS.get(tensor.format)
    if layout:
        return 4 * tensor.shape[0] * layout.row_words(tensor.shape[-1])
    return tensor.nbytes // FLOAT_DTYPES[tensor.format].itemsize * dtype.itemsize


@dataclass(eq=False)
class Matrix:
    """A matrix on the device. Its rows are each expert's outputs in turn, padded to `height`."""

    values: torch.Tensor
    layout: Layout | None
    experts: int
    outputs: int
    height: int
    width: int
    bias: torch.Tensor | None


class WeightLoader:
    """Copies weights to one device, a chunk of rows at a time."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def vector(self, *parts: StoredTensor) -> torch.Tensor:
        return torch.tensor(np.concatenate([part.floats() for part in parts]), device=self._device)

    def integers(self, values: NDArray[np.int32]) -> torch.Tensor:
        return torch.tensor(values, device=self._device)

    def matrix(self, parts: Sequence[stored.Matrix]) -> Matrix:
        """Load one matrix with the outputs of all parts, which have one kind of format."""
        experts = len(parts[0].stack)
        width = parts[0].inputs
        layout = LAYOUTS.get(parts[0].format)
        outputs = sum(part.outputs for part in parts)
        # So that each plane starts at a multiple of 16 bytes.
        height = round_up(experts * outputs, 4)
        row_size = layout.row_words(width) if layout else width
        dtype = torch.int32 if layout else self._dtype
        values = torch.zeros(height * row_size, dtype=dtype, device=self._device)
        matrix = Matrix(values, layout, experts, outputs, height, width, self._bias(parts, experts))
        first_row = 0
        for expert in range(experts):
            for part in parts:
                self._fill(matrix, first_row, part.stack[expert])
                first_row += part.outputs
        return matrix

    def _fill(self, matrix: Matrix, first_row: int, tensor: StoredTensor) -> None:
        read_rows = tensor.row_reader()
        rows_at_once = max(1, _VALUES_AT_ONCE // matrix.width)
        for start in range(0, tensor.shape[0], rows_at_once):
            chunk = plain_rows(read_rows(slice(start, start + rows_at_once)), tensor.format)
            rows = torch.from_numpy(np.require(chunk, requirements=["C", "W"])).to(self._device)
            row = first_row + start
            if matrix.layout:
                repack(rows, tensor.format, matrix.values, matrix.height, row)
            else:
                target = matrix.values.view(matrix.height, matrix.width)
                target[row : row + len(rows)] = rows.view(FLOAT_DTYPES[tensor.format])

    def _bias(self, parts: Sequence[stored.Matrix], experts: int) -> torch.Tensor | None:
        if not any(part.bias for part in parts):
            return None
        biases = []
        for part in parts:
            if part.bias:
                biases.append(part.bias.floats().reshape(experts, -1))
            else:
                biases.append(np.zeros((experts, part.outputs), np.float32))
        return torch.tensor(np.hstack(biases), device=self._device)
