"""Each op's weights, on the device."""

from __future__ import annotations

import functools

import torch

from backends.cuda.merging import Products
from backends.cuda.weights import Matrix, WeightLoader
from backends.models.decoder import Decoder
from backends.models.ops import Convolve, Embed, Linear, Op
from backends.weights.tensors import StoredTensor


class ResidentWeights:
    def __init__(self, decoder: Decoder, loader: WeightLoader) -> None:
        matrix, self._loader = functools.cache(loader.matrix), loader
        self.matrices: dict[Op, Matrix] = {}
        self._vectors: dict[tuple[int, ...], torch.Tensor] = {}
        for op in decoder.ops:
            if isinstance(op, Products):
                self.matrices[op] = matrix(op.matrices)
            elif isinstance(op, Embed | Linear):
                self.matrices[op] = matrix((op.table if isinstance(op, Embed) else op.matrix,))
            elif isinstance(op, Convolve):
                self._load(*op.taps)
                self._load(op.bias)
            else:
                for tensor in op.tensors:
                    self._load(tensor)

    def vector(self, *parts: StoredTensor | None) -> torch.Tensor | None:
        """None for a weight that an op does not have."""
        return self._vectors[tuple(map(id, parts))] if parts[0] else None

    def _load(self, *parts: StoredTensor | None) -> None:
        if given := [each for each in parts if each]:
            self._vectors[tuple(map(id, given))] = self._loader.vector(*given)
