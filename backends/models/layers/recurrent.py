"""Layers with a recurrent state. Each tensor-parallel rank computes the whole of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.ops import Linear, Op
from backends.models.portable import elementwise, exp, inverse_root
from backends.models.weights import Weights, parts_of
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

_L2_EPSILON = 1e-6


def taps_of(weight: StoredTensor) -> tuple[StoredTensor, ...]:
    """Split a depthwise convolution's [channel, tap] into a vector for each tap."""
    return tuple(map(from_floats, weight.floats().T))


@dataclass(frozen=True)
class GatedDeltaNet:
    """Qwen3.5's linear attention: short convolutions, the gated delta rule, a gated norm."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    epsilon: float
    tiled: bool

    def __call__(self, rows: Op, weights: Weights) -> Op:
        heads = self.value_heads
        width = self.value_heads * self.value_dim
        if heads % self.key_heads:
            raise StartupError(f"{heads} value heads cannot share {self.key_heads} key heads")
        key_width = self.key_heads * self.key_dim
        parts = parts_of("in_proj_qkv", queries=key_width, keys=key_width, values=width)
        weights = weights.split(**parts)

        def project(name: str, outputs: int, least: Precision = Precision.ANY) -> Op:
            return Linear(rows, weights.matrix(name, outputs, rows.width, least=least))

        projections = {
            "queries": project("queries", key_width),
            "keys": project("keys", key_width),
            "values": project("values", width),
        }
        gate = project("in_proj_z", width)
        # They are tiny, and an error in a decay adds up over the whole context.
        decays = project("in_proj_a", heads, Precision.AS_STORED)
        strengths = project("in_proj_b", heads, Precision.AS_STORED)
        filters = weights.tensor("conv1d.weight", 2 * key_width + width, self.taps)

        def convolve(name: str) -> Op:
            taps = taps_of(filters.rows(parts[name].rows))
            return ops.Convolve(projections[name], taps, then_silu=True)

        queries = convolve("queries")
        keys = convolve("keys")
        values = convolve("values")
        rates = -elementwise(exp, weights.tensor("A_log", heads).floats())
        attended = ops.DeltaRule(
            self._l2_norm(queries, inverse_root(self.key_dim)),
            self._l2_norm(keys, 1.0),
            values,
            decays,
            strengths,
            self.key_dim,
            from_floats(rates),
            weights.tensor("dt_bias", heads),
            self.tiled,
        )
        normed = ops.HeadNorm(attended, weights.tensor("norm.weight", self.value_dim), self.epsilon)
        return Linear(ops.Gate(gate, normed), weights.matrix("out_proj", rows.width, width))

    def _l2_norm(self, heads: Op, length: float) -> Op:
        """Scale each head to an L2 norm of `length`, by way of an RMS norm."""
        weight = np.full(self.key_dim, length * inverse_root(self.key_dim), np.float32)
        return ops.HeadNorm(heads, from_floats(weight), _L2_EPSILON / self.key_dim)
