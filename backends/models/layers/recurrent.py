"""Layers with a recurrent state. Each tensor-parallel rank computes the whole of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.ops import Linear, Op
from backends.models.portable import each, exp, inverse_root
from backends.models.weights import Weights, parts_of
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

_L2_EPSILON = 1e-6


def taps_of(weight: StoredTensor) -> tuple[StoredTensor, ...]:
    """Of a depthwise convolution's [channel, tap]."""
    return tuple(map(from_floats, weight.floats().T))


@dataclass(frozen=True)
class GatedDeltaNet:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    epsilon: float
    tiled: bool

    def __call__(self, rows: Op, weights: Weights) -> Op:
        heads, width = self.value_heads, self.value_heads * self.value_dim
        if heads % self.key_heads:
            raise StartupError(f"{heads} value heads cannot share {self.key_heads} key heads")
        key_width = self.key_heads * self.key_dim
        parts = parts_of("in_proj_qkv", queries=key_width, keys=key_width, values=width)
        weights = weights.split(**parts)

        def project(name: str, outputs: int, least: Precision = Precision.ANY) -> Op:
            return Linear(rows, weights.matrix(name, outputs, rows.width, least=least))

        mixed = list(map(project, parts, (key_width, key_width, width)))
        gate = project("in_proj_z", width)
        # They are tiny, and an error in a decay adds up over the whole context.
        decays, strengths = (project(f"in_proj_{x}", heads, Precision.AS_STORED) for x in "ab")
        filters = weights.tensor("conv1d.weight", 2 * key_width + width, self.taps)
        queries, keys, values = (
            ops.Convolve(one, taps_of(filters.rows(part.rows)), then_silu=True)
            for one, part in zip(mixed, parts.values(), strict=True)
        )
        rates = -each(exp, weights.tensor("A_log", heads).floats())
        remembered = ops.DeltaRule(
            self._of_length(queries, inverse_root(self.key_dim)),
            self._of_length(keys, 1.0),
            values,
            decays,
            strengths,
            self.key_dim,
            from_floats(rates),
            weights.tensor("dt_bias", heads),
            self.tiled,
        )
        normed = ops.HeadNorm(
            remembered, weights.tensor("norm.weight", self.value_dim), self.epsilon
        )
        return Linear(ops.Gate(gate, normed), weights.matrix("out_proj", rows.width, width))

    def _of_length(self, heads: Op, length: float) -> Op:
        weight = np.full(self.key_dim, length * inverse_root(self.key_dim), np.float32)
        return ops.HeadNorm(heads, from_floats(weight), _L2_EPSILON / self.key_dim)
