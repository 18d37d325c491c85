"""Ops that treat each row alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from backends.models.matrix import Matrix
from backends.models.ngrams import NgramTable
from backends.models.ops.base import Op, Shape
from backends.weights.tensors import StoredTensor


@dataclass(eq=False, repr=False)
class Embed(Op):
    """Looks up a row of `table` for each token. A segment is 1 in the second text of a pair."""

    table: Matrix
    by: Literal["token", "position", "segment"] = "token"

    def _shape(self) -> Shape:
        return self.table.inputs, ()

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.table,)


@dataclass(eq=False, repr=False)
class NgramEmbed(Op):
    """Looks up the n-grams that end in each token. The host reads their rows from the disk."""

    table: NgramTable

    def _shape(self) -> Shape:
        return self.table.width, ()


@dataclass(eq=False, repr=False)
class ApplyFeatures(Op):
    """Puts media features into the rows that have any: level 0 replaces, and other levels add."""

    source: Op
    level: int

    def _shape(self) -> Shape:
        self._require_input_rows()
        return self.source.shape


@dataclass(eq=False, repr=False)
class RmsNorm(Op):
    """Divides each row by its root mean square, and multiplies it by the weight."""

    source: Op
    weight: StoredTensor
    epsilon: float

    def _shape(self) -> Shape:
        self._require(self.weight.shape == (self.source.width,), "a weight as wide as its input")
        return self.source.shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.weight,)


@dataclass(eq=False, repr=False)
class PartNorm(RmsNorm):
    """The RMS norm of each of a row's equal parts. Each has its own part of the weight."""

    parts: int

    def _shape(self) -> Shape:
        self._require_parts(self.parts, self.source)
        return super()._shape()


@dataclass(eq=False, repr=False)
class LayerNorm(Op):
    """Gives each row a mean of 0 and a variance of 1, then applies the weight and the bias."""

    source: Op
    weight: StoredTensor
    bias: StoredTensor
    epsilon: float

    def _shape(self) -> Shape:
        fits = self.weight.shape == self.bias.shape == (self.source.width,)
        self._require(fits, "a weight and a bias as wide as its input")
        return self.source.shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.weight, self.bias


@dataclass(eq=False, repr=False)
class HeadNorm(Op):
    """The RMS norm of each head of a row. A head is as wide as the weight."""

    source: Op
    weight: StoredTensor
    epsilon: float

    def _shape(self) -> Shape:
        self._require(self.source.width % self.weight.shape[0] == 0, "whole heads")
        return self.source.shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.weight,)


@dataclass(frozen=True)
class Activation:
    """How a `Gate` combines its inputs: as f(gate) * up, where `gelu` is the form with tanh.

    `clamped` is gpt-oss's g * sigmoid(slope * g) * (up + 1). There g is the gate cut off at
    `limit`, and `up` is cut off at `limit` both ways.
    """

    name: Literal["silu", "gelu", "erf_gelu", "relu", "sigmoid", "identity", "clamped"]
    slope: float = 1.0
    limit: float = math.inf


SILU = Activation("silu")
SIGMOID = Activation("sigmoid")
PRODUCT = Activation("identity")


@dataclass(eq=False, repr=False)
class Gate(Op):
    """A gated linear unit: the activation of `gate`, times `up`."""

    gate: Op
    up: Op
    activation: Activation = SILU


@dataclass(eq=False, repr=False)
class Gelu(Op):
    """The GELU, with the error function, or with tanh if it is `approximate`."""

    source: Op
    approximate: bool = False


@dataclass(eq=False, repr=False)
class Sigmoid(Op):
    source: Op


@dataclass(eq=False, repr=False)
class SignedRoot(Op):
    """The square root of each value's magnitude, or of `least` if that is more, with its sign."""

    source: Op
    least: float


@dataclass(eq=False, repr=False)
class RowGate(Op):
    """Cuts each row into a part for each value of `gate`, and scales it by the value's sigmoid."""

    source: Op
    gate: Op

    def _shape(self) -> Shape:
        self._require(self.gate.row_origin == self.source.row_origin, "a gate for each row")
        self._require_parts(self.gate.width, self.source)
        return self.source.shape


@dataclass(eq=False, repr=False)
class Scale(Op):
    source: Op
    factor: float


def scaled(rows: Op, factor: float) -> Op:
    """Return the rows times a factor, with no op for a factor of 1."""
    return rows if factor == 1 else Scale(rows, factor)


@dataclass(eq=False, repr=False)
class SoftCap(Op):
    """Bounds each value smoothly, as cap * tanh(value / cap)."""

    source: Op
    cap: float


@dataclass(eq=False, repr=False)
class Clamp(Op):
    """Cuts each value off at `low` and at `high`."""

    source: Op
    low: float
    high: float

    def _shape(self) -> Shape:
        # Kernels pad rows with zeros, which must stay.
        self._require(self.low <= 0 <= self.high, "bounds on both sides of zero")
        return self.source.shape
