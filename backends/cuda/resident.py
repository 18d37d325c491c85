"""Each op's weights, on the device."""

from __future__ import annotations

import functools

import torch

from backends.cuda.weights import Matrix, WeightLoader
from backends.models.graph import Graph
from backends.models.ops import Columns, Convolve, Op
from backends.weights.tensors import StoredTensor


class ResidentWeights:
    """Loads all of a graph's weights at once: nothing may be loaded while a step is captured."""

    def __init__(self, graph: Graph, loader: WeightLoader) -> None:
        self._loader = loader
        self.matrices: dict[Op, Matrix] = {}
        self.orders: dict[Columns, torch.Tensor] = {}
        self._vectors: dict[tuple[int, ...], torch.Tensor] = {}
        # An embedding and a tied LM head share one matrix.
        load_matrix = functools.cache(loader.matrix)
        for op in graph.ops:
            if op.matrices:
                self.matrices[op] = load_matrix(op.matrices)
            elif isinstance(op, Columns):
                self.orders[op] = loader.integers(op.order)
            elif isinstance(op, Convolve):
                self._load_vector(*op.taps)
                if op.bias:
                    self._load_vector(op.bias)
            else:
                for tensor in op.tensors:
                    self._load_vector(tensor)

    def vector(self, *parts: StoredTensor | None) -> torch.Tensor | None:
        """Return the parts as one float32 vector, or None for a weight that an op lacks."""
        return self._vectors[tuple(map(id, parts))] if parts[0] else None

    def _load_vector(self, *parts: StoredTensor) -> None:
        self._vectors[tuple(map(id, parts))] = self._loader.vector(*parts)
