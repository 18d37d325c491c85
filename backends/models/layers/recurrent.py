"""Layers with a recurrent state. Each tensor-parallel rank computes the whole of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.ops import Linear, Op
from backends.models.portable import elementwise, exp, inverse_root
from backends.models.weights import Part, Weights, parts_by_head, parts_of
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

# Configs write infinity as a number that is at least so large.
_NO_LIMIT = 1e20
_L2_EPSILON = 1e-6


def taps_of(weight: StoredTensor, dilation: int = 1) -> tuple[StoredTensor, ...]:
    """Split a depthwise convolution's [channel, tap] into a vector for each token in its reach."""
    channels, count = weight.shape
    taps = np.zeros(((count - 1) * dilation + 1, channels), np.float32)
    taps[::dilation] = weight.floats().T
    return tuple(map(from_floats, taps))


def _decay_rates(weights: Weights, heads: int) -> StoredTensor:
    return from_floats(-elementwise(exp, weights.tensor("A_log", heads).floats()))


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
    output_gate: ops.Activation = ops.SILU

    def __call__(self, rows: Op, weights: Weights) -> Op:
        heads = self.value_heads
        width = self.value_heads * self.value_dim
        if heads % self.key_heads:
            raise StartupError(f"{heads} value heads cannot share {self.key_heads} key heads")
        key_width = self.key_heads * self.key_dim
        parts = parts_of("in_proj_qkv", queries=key_width, keys=key_width, values=width)
        weights = weights.split(**parts).split_if_fused(**self._parts_by_key_head())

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
        attended = ops.DeltaRule(
            self._l2_norm(queries, inverse_root(self.key_dim)),
            self._l2_norm(keys, 1.0),
            values,
            decays,
            self.key_dim,
            _decay_rates(weights, heads),
            weights.tensor("dt_bias", heads),
            strengths,
            self.tiled,
        )
        normed = ops.HeadNorm(attended, weights.tensor("norm.weight", self.value_dim), self.epsilon)
        gated = ops.Gate(gate, normed, self.output_gate)
        return Linear(gated, weights.matrix("out_proj", rows.width, width))

    def _parts_by_key_head(self) -> dict[str, Part]:
        """Return the parts of Qwen3-Next's two matrices, which have one key head after another."""
        group = self.value_heads // self.key_heads
        values = group * self.value_dim
        sizes = {"queries": self.key_dim, "keys": self.key_dim, "values": values}
        wide = parts_by_head("in_proj_qkvz", self.key_heads, **sizes, in_proj_z=values)
        return wide | parts_by_head("in_proj_ba", self.key_heads, in_proj_b=group, in_proj_a=group)

    def _l2_norm(self, heads: Op, length: float) -> Op:
        """Scale each head to an L2 norm of `length`, by way of an RMS norm."""
        weight = np.full(self.key_dim, length * inverse_root(self.key_dim), np.float32)
        return ops.HeadNorm(heads, from_floats(weight), _L2_EPSILON / self.key_dim)


@dataclass(frozen=True)
class Mamba2:
    """Short convolutions, the selective scan, a gate, and a norm for each group of heads."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    taps: int
    epsilon: float
    has_bias: bool
    has_convolution_bias: bool

    def __call__(self, rows: Op, weights: Weights) -> Op:
        if self.groups < 1 or self.heads % self.groups:
            raise StartupError(f"{self.heads} Mamba heads cannot form {self.groups} groups")
        width = self.heads * self.head_dim
        key_width = self.groups * self.state_dim
        convolved = {"values": width, "keys": key_width, "queries": key_width}
        widths = {"z": width, **convolved, "dt": self.heads}
        weights = weights.split(**parts_of("in_proj", **widths))
        projections: dict[str, Op] = {
            name: Linear(rows, weights.matrix(name, outputs, rows.width, bias=self.has_bias))
            for name, outputs in widths.items()
        }

        channels = sum(convolved.values())
        filters = weights.tensor("conv1d.weight", channels, self.taps)
        biases = weights.tensor("conv1d.bias", channels) if self.has_convolution_bias else None
        for name, part in parts_of("conv1d", **convolved).items():
            taps = taps_of(filters.rows(part.rows))
            bias = biases.rows(part.rows) if biases else None
            projections[name] = ops.Convolve(projections[name], taps, bias, then_silu=True)

        scanned = ops.SelectiveScan(
            projections["queries"],
            projections["keys"],
            projections["values"],
            projections["dt"],
            self.state_dim,
            _decay_rates(weights, self.heads),
            weights.tensor("dt_bias", self.heads),
            weights.tensor("D", self.heads),
        )
        gated = ops.Gate(projections["z"], scanned)
        normed = ops.PartNorm(gated, weights.norm("norm", width), self.epsilon, self.groups)
        return Linear(normed, weights.matrix("out_proj", rows.width, width, bias=self.has_bias))


def check_mamba(activation: str, step_limits: Sequence[float] | None) -> None:
    """Refuse the settings of a config that `Mamba2` lacks."""
    if activation not in ("silu", "swish"):
        raise UnsupportedModelError(f"the convolution's activation {activation!r} is not SiLU")
    least, most = step_limits or (0, math.inf)
    if least > 0 or most < _NO_LIMIT:
        raise UnsupportedModelError(f"the time_step_limit {step_limits} is not supported")
