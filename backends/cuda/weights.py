"""Loads stored tensors onto the device. Floats take the compute type; quantised blocks stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from backends.weights.tensors import StoredTensor

FLOAT_FORMATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def device_bytes(tensor: StoredTensor, dtype: torch.dtype) -> int:
    if stored := FLOAT_FORMATS.get(tensor.format):
        return tensor.nbytes // stored.itemsize * dtype.itemsize
    return tensor.nbytes


@dataclass(eq=False)
class Matrix:
    values: torch.Tensor  # [expert, output, values or bytes of a row]
    layout: str
    width: int
    bias: torch.Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def stride(self) -> int:
        return self.values.shape[2]


def side_by_side(parts: Sequence[Matrix]) -> Matrix:
    """One matrix with the outputs of all."""
    values, bias = torch.cat([part.values for part in parts], 1), None
    if any(part.bias is not None for part in parts):
        zeros = partial(torch.zeros, device=values.device)
        bias = torch.cat(
            [zeros(each.outputs) if each.bias is None else each.bias for each in parts]
        )
    return Matrix(values, parts[0].layout, parts[0].width, bias)


class WeightLoader:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def vector(self, tensor: StoredTensor) -> torch.Tensor:
        return torch.tensor(tensor.floats(), device=self._device)

    def matrix(self, stack: Sequence[StoredTensor], bias: StoredTensor | None = None) -> Matrix:
        first = stack[0]
        stored, (outputs, width) = FLOAT_FORMATS.get(first.format), first.shape
        shape = len(stack), outputs, width if stored else first.nbytes // outputs
        values = torch.empty(
            shape, dtype=self._dtype if stored else torch.uint8, device=self._device
        )
        for tensor, target in zip(stack, values, strict=True):
            rows = torch.from_numpy(np.require(tensor.read(), requirements=["C", "W"]))
            target.copy_(rows.view(stored or torch.uint8))
        offset = None if bias is None else self.vector(bias)
        return Matrix(values, "float" if stored else first.format, width, offset)
