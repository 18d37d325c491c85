"""Each op's weights, on the device."""

from __future__ import annotations

import functools

import torch

from backends.cuda.merging import Products
from backends.cuda.weights import Matrix, WeightLoader, side_by_side
from backends.models import matrix as stored
from backends.models.decoder import Decoder
from backends.models.ops import Embed, Linear, Op


class ResidentWeights:
    def __init__(self, decoder: Decoder, loader: WeightLoader) -> None:
        def load(matrix: stored.Matrix) -> Matrix:
            return loader.matrix(matrix.stack, matrix.bias)

        load_once = functools.cache(load)
        self.matrices: dict[Op, Matrix] = {}
        self.vectors: dict[Op, list[torch.Tensor]] = {}
        for op in decoder.ops:
            if isinstance(op, Products):
                self.matrices[op] = side_by_side([load(each) for each in op.matrices])
            elif isinstance(op, Embed | Linear):
                self.matrices[op] = load_once(op.table if isinstance(op, Embed) else op.matrix)
            else:
                self.vectors[op] = [loader.vector(tensor) for tensor in op.tensors]
