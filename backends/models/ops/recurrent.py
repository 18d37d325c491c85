"""Ops with a state of fixed size for each sequence, which each token updates in turn."""

from __future__ import annotations

from dataclasses import dataclass

from backends.models.ops.base import Op, Shape
from backends.models.ops.stateful import Stateful, StateSpec
from backends.weights.tensors import StoredTensor


@dataclass(eq=False, repr=False)
class Recurrent(Stateful):
    def _require_tokens(self) -> None:
        self._require(not any(each.rows for each in self.inputs.values()), "a row for each token")


@dataclass(eq=False, repr=False)
class Convolve(Recurrent):
    """Each channel's weighted sum over the last few tokens. The last tap is the token's own."""

    source: Op
    taps: tuple[StoredTensor, ...]
    bias: StoredTensor | None = None
    then_silu: bool = False

    def _shape(self) -> Shape:
        self._require_tokens()
        fits = all(each.shape == (self.source.width,) for each in self.taps)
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
class DeltaRule(Recurrent):
    """The gated delta rule. Each value head has a matrix S, and for each token:

    S *= exp(rate * softplus(decay + bias))
    S += outer(key, sigmoid(strength) * (value - key @ S))
    result = query @ S
    """

    queries: Op
    keys: Op
    values: Op
    decays: Op
    strengths: Op
    key_dim: int
    rates: StoredTensor
    biases: StoredTensor
    # Whether neighbouring value heads have different key heads, and not the same one.
    tiled: bool = False

    def _shape(self) -> Shape:
        self._require_tokens()
        self._require(self.queries.width == self.keys.width, "queries and keys of one width")
        each_head = {self.rates.shape, self.biases.shape, (self.strengths.width,)}
        self._require(each_head == {(self.heads,)}, "a rate, a bias and a strength for each head")
        whole = not (self.keys.width % self.key_dim or self.values.width % self.heads)
        self._require(whole and self.heads % self.key_heads == 0, "whole heads for each key")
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
