"""Ops that treat each row alone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from backends.models.matrix import Matrix
from backends.models.ops.base import Op, Shape
from backends.weights.tensors import StoredTensor


@dataclass(eq=False, repr=False)
class Embed(Op):
    """One row for each token of the step. Its segment is 1 in the second text of a pair."""

    table: Matrix
    by: Literal["token", "position", "segment"] = "token"

    def _shape(self) -> Shape:
        return self.table.inputs, ()

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.table,)


@dataclass(eq=False, repr=False)
class ApplyFeatures(Op):
    """Where a token has media features, level 0 replaces its row and other levels add to it."""

    source: Op
    level: int

    def _shape(self) -> Shape:
        self._require(not self.source.rows, "one row for each token")
        return self.source.shape


@dataclass(eq=False, repr=False)
class Norm(Op):
    """RMS norm."""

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
class LayerNorm(Op):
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
    """RMS norm of each run of values that is as long as the weight."""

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
    """`clamped` is gpt-oss's: g * sigmoid(slope * g) * (up + 1), with g at most `limit` and `up`
    within it. The others are f(gate) * up, and `gelu` is the form with tanh."""

    name: Literal["silu", "gelu", "sigmoid", "identity", "clamped"]
    slope: float = 1.0
    limit: float = math.inf


SILU = Activation("silu")


@dataclass(eq=False, repr=False)
class Gate(Op):
    gate: Op
    up: Op
    activation: Activation = SILU


@dataclass(eq=False, repr=False)
class Gelu(Op):
    """With the error function, unless it is `approximate`."""

    source: Op
    approximate: bool = False


@dataclass(eq=False, repr=False)
class Sigmoid(Op):
    source: Op


@dataclass(eq=False, repr=False)
class Weigh(Op):
    """Each row times the sigmoid of its one value in `gate`."""

    source: Op
    gate: Op

    def _shape(self) -> Shape:
        self._require(self.gate.shape == (1, self.source.rows), "one value for each row")
        return self.source.shape


@dataclass(eq=False, repr=False)
class Scale(Op):
    source: Op
    factor: float


def scaled(rows: Op, factor: float) -> Op:
    return rows if factor == 1 else Scale(rows, factor)


@dataclass(eq=False, repr=False)
class SoftCap(Op):
    """cap * tanh(source / cap)"""

    source: Op
    cap: float
