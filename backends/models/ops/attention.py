"""Ops whose state is in the KV cache."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backends.models.matrix import Heads
from backends.models.ops.base import Op, Shape
from backends.models.ops.stateful import KvSpec, Stateful
from backends.models.portable import log
from backends.models.rope import Rope
from backends.weights.tensors import StoredTensor


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms of each head's query and key."""

    query: StoredTensor
    key: StoredTensor
    epsilon: float


@dataclass(frozen=True)
class QueryGrowth:
    """Scales a query by 1 + rate * log(1 + position // period), as Llama 4 does."""

    rate: float
    period: int

    def table(self, length: int) -> NDArray[np.float32]:
        """Return the factor for each position of a context."""
        factors = [1 + self.rate * log(1 + count) for count in range(length // self.period + 1)]
        return np.array(factors, np.float32)[np.arange(length) // self.period]


@dataclass(frozen=True)
class Sinks:
    """A score for each head that takes part in its softmax, and has no value."""

    scores: StoredTensor
    axis: Heads | None = None


@dataclass(eq=False, repr=False)
class Attention(Stateful):
    """Attention whose keys and values are kept in the KV cache.

    Queries and keys are normed and then rotated, if it has `norms` and a `rope`.
    """

    queries: Op
    keys: Op
    values: Op
    head_dim: int
    scale: float
    rope: Rope | None
    # How many positions a query sees, its own among them.
    window: int | None = None
    norms: HeadNorms | None = None
    sinks: Sinks | None = None
    growth: QueryGrowth | None = None
    # If not, queries also see later positions, and so a step must hold a whole prompt.
    causal: bool = True

    def _shape(self) -> Shape:
        self._require(self.causal or not self.window, "no window, unless it is causal")
        self._require_input_rows()
        self._require(self.keys.width == self.values.width, "keys and values of one width")
        self._require(self.keys.width % self.head_dim == 0, "whole heads")
        self._require(self.queries.width % self.keys.width == 0, "as many queries for each key")
        self._require(not self.rope or self.rope.reach <= self.head_dim, "a rope within a head")
        if self.sinks:
            self._require(self.sinks.scores.shape == (self.heads,), "a sink for each head")
        return self.queries.shape

    @property
    def cache_spec(self) -> KvSpec:
        return KvSpec(self.kv_heads, self.head_dim, self.window)

    @property
    def heads(self) -> int:
        return self.queries.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_dim

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        norms = (self.norms.query, self.norms.key) if self.norms else ()
        return (*norms, self.sinks.scores) if self.sinks else norms


@dataclass(eq=False, repr=False)
class SharedAttention(Op):
    """Attends as an `earlier` op does, to its keys and values, with other queries."""

    queries: Op
    earlier: Attention
    # Takes the place of the earlier op's norm of its queries.
    query_norm: StoredTensor | None = None

    def _shape(self) -> Shape:
        self._require(bool(self.query_norm) == bool(self.earlier.norms), "the earlier op's norms")
        return super()._shape()

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.query_norm,) if self.query_norm else ()
