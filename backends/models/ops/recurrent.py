"""Ops with a state of fixed size for each sequence, which each token updates in turn."""

from __future__ import annotations

from dataclasses import dataclass

from backends.models.ops.base import Op, Shape
from backends.models.ops.stateful import Stateful, StateSpec
from backends.weights.tensors import StoredTensor


@dataclass(eq=False, repr=False)
class Recurrent(Stateful):
    """An op whose state has a slot for each sequence."""


@dataclass(eq=False, repr=False)
class Convolve(Recurrent):
    """A causal convolution of each channel over tokens. The last tap is the token's own."""

    source: Op
    taps: tuple[StoredTensor, ...]
    bias: StoredTensor | None = None
    then_silu: bool = False

    def _shape(self) -> Shape:
        self._require_input_rows()
        fits = all(tap.shape == (self.source.width,) for tap in self.taps)
        self._require(self.taps and fits, "taps as wide as its input")
        return self.source.shape

    @property
    def cache_spec(self) -> StateSpec:
        earlier_tokens = len(self.taps) - 1
        return StateSpec(rows=max(1, earlier_tokens), width=self.width)

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.taps


@dataclass(eq=False, repr=False)
class MatrixMemory(Recurrent):
    """Each value head has a matrix S of [key, value], which decays and which keys write to."""

    queries: Op
    keys: Op
    values: Op
    # One for each value head, like the `rates` and the `biases`.
    decays: Op
    key_dim: int
    rates: StoredTensor
    biases: StoredTensor

    def _shape(self) -> Shape:
        self._require_input_rows()
        self._require(self.queries.width == self.keys.width, "queries and keys of one width")
        shapes = {tensor.shape for tensor in self.tensors}
        self._require(shapes == {(self.heads,)}, "weights with a value for each head")
        self._require(self.keys.width % self.key_dim == 0, "whole key heads")
        self._require(self.values.width % self.heads == 0, "whole value heads")
        self._require(self.heads % self.key_heads == 0, "as many value heads for each key head")
        return self.values.shape

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(rows=1, width=self.key_dim * self.width)

    @property
    def heads(self) -> int:
        return self.decays.width

    @property
    def key_heads(self) -> int:
        return self.keys.width // self.key_dim

    @property
    def value_dim(self) -> int:
        return self.values.width // self.heads

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.rates, self.biases


@dataclass(eq=False, repr=False)
class DeltaRule(MatrixMemory):
    """The gated delta rule. For each token:

    S *= exp(rate * softplus(decay + bias))
    S += outer(key, sigmoid(strength) * (value - key @ S))
    result = query @ S
    """

    strengths: Op
    # Whether neighbouring value heads have different key heads, and not the same one.
    tiled: bool = False

    def _shape(self) -> Shape:
        self._require(self.strengths.width == self.heads, "a strength for each head")
        return super()._shape()


@dataclass(eq=False, repr=False)
class SelectiveScan(MatrixMemory):
    """Mamba 2's scan. For each token:

    step = softplus(decay + bias)
    S = S * exp(rate * step) + outer(key, step * value)
    result = query @ S + skip * value
    """

    skips: StoredTensor

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return *super().tensors, self.skips
