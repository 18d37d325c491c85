"""Loads stored tensors onto the device. Floats take the compute type; quantised ones stay so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from backends.cuda.layouts import LAYOUTS, Layout
from backends.cuda.repack import repack
from backends.models import matrix as stored
from backends.weights.tensors import StoredTensor

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_VALUES_AT_ONCE = 1 << 26


def device_bytes(tensor: StoredTensor, dtype: torch.dtype) -> int:
    if layout := LAYOUTS.get(tensor.format):
        return 4 * tensor.shape[0] * layout.row_words(tensor.shape[-1])
    return tensor.nbytes // FLOAT_DTYPES[tensor.format].itemsize * dtype.itemsize


@dataclass(eq=False)
class Matrix:
    """Its rows are each expert's outputs in turn, and padding up to `height`."""

    values: torch.Tensor
    layout: Layout | None
    experts: int
    outputs: int
    height: int
    width: int
    bias: torch.Tensor | None


class WeightLoader:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def vector(self, *parts: StoredTensor) -> torch.Tensor:
        return torch.tensor(np.concatenate([each.floats() for each in parts]), device=self._device)

    def matrix(self, parts: Sequence[stored.Matrix]) -> Matrix:
        """One matrix with the outputs of all, which have one kind of format."""
        experts, width, layout = len(parts[0].stack), parts[0].inputs, LAYOUTS.get(parts[0].format)
        outputs = sum(each.outputs for each in parts)
        # So that each plane starts at a multiple of 16 bytes.
        height = -(-experts * outputs // 4) * 4
        size, dtype = (layout.row_words(width), torch.int32) if layout else (width, self._dtype)
        values, row = torch.zeros(height * size, dtype=dtype, device=self._device), 0
        for tensor in (part.stack[expert] for expert in range(experts) for part in parts):
            read_rows, at_once = tensor.row_reader(), max(1, _VALUES_AT_ONCE // width)
            for start in range(0, tensor.shape[0], at_once):
                chunk = read_rows(slice(start, start + at_once))
                chunk = np.require(chunk, requirements=["C", "W"])
                rows = torch.from_numpy(chunk).to(self._device)
                if layout:
                    repack(rows, tensor.format, values, height, row)
                else:
                    floats = rows.view(FLOAT_DTYPES[tensor.format])
                    values.view(height, width)[row : row + len(rows)] = floats
                row += len(rows)
        return Matrix(values, layout, experts, outputs, height, width, self._bias(parts, experts))

    def _bias(self, parts: Sequence[stored.Matrix], experts: int) -> torch.Tensor | None:
        if not any(each.bias for each in parts):
            return None
        biases = [
            each.bias.floats().reshape(experts, -1)
            if each.bias
            else np.zeros((experts, each.outputs), np.float32)
            for each in parts
        ]
        return torch.tensor(np.hstack(biases), device=self._device)
