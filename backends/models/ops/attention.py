"""Ops whose state is in the KV cache."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backends.models.matrix import Heads
from backends.models.ops.base import Op, Shape
from backends.models.ops.stateful import IndexSpec, KvSpec, Stateful
from backends.models.portable import log
from backends.models.rope import Rope
from backends.weights.tensors import StoredTensor
from scheduler.config import BLOCK_SIZE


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


@dataclass(frozen=True)
class DistanceBias:
    """What each head adds to a score, by how far the key lies after the query."""

    # Each head has a value for each distance from -reach to reach. Further ones count as those.
    values: StoredTensor
    reach: int


@dataclass(eq=False, repr=False)
class PickRuns(Stateful):
    """An indexer: picks the `count` runs of `run` positions that each token attends to.

    A run's key is that of its last token, rotated for its first position. Its score is the sum of
    its positive products with the query's heads. Only whole runs are picked, and of equal ones the
    first. The result has their numbers, in any order, and -1 where there are too few.
    """

    queries: Op
    keys: Op
    rope: Rope
    run: int
    count: int

    def _shape(self) -> Shape:
        self._require_input_rows()
        self._require(self.queries.width % self.head_dim == 0, "whole heads")
        self._require(
            self.rope.width <= self.head_dim and not self.rope.gap, "a rope within a head"
        )
        self._require(BLOCK_SIZE % self.run == 0, "runs that fill the cache's blocks")
        return self.count, ()

    @property
    def cache_spec(self) -> IndexSpec:
        return IndexSpec(self.run, self.head_dim)

    @property
    def head_dim(self) -> int:
        return self.keys.width

    @property
    def heads(self) -> int:
        return self.queries.width // self.head_dim


@dataclass(eq=False, repr=False)
class Attention(Stateful):
    """Attention whose keys and values are kept in the KV cache.

    Queries and keys are normed and then rotated, if it has `norms` and a `rope`. Scores are capped
    and then biased, if it has a `cap` and a `bias`.
    """

    queries: Op
    keys: Op
    # None if it has a `latent_dim`.
    values: Op | None
    head_dim: int
    scale: float
    rope: Rope | None
    # A query sees the positions that are fewer than this many away.
    window: int | None = None
    norms: HeadNorms | None = None
    sinks: Sinks | None = None
    growth: QueryGrowth | None = None
    # If not, queries also see later positions, and so a step must hold a whole prompt.
    causal: bool = True
    cap: float | None = None
    bias: DistanceBias | None = None
    # In latent attention there is one key, and its last so many dimensions are the value.
    latent_dim: int = 0
    # If set, a query sees only these runs, and the one that it has not finished.
    picks: PickRuns | None = None
    # If set, a query in one of its prompt's `Media.whole_runs` also sees the rest of that run.
    sees_whole_runs: bool = False

    def _shape(self) -> Shape:
        self._require_input_rows()
        self._require(self.keys.width % self.head_dim == 0, "whole heads")
        self._require(self.queries.width % self.keys.width == 0, "as many queries for each key")
        self._require(not self.rope or self.rope.reach <= self.head_dim, "a rope within a head")
        if self.values:
            self._require(self.keys.width == self.values.width, "keys and values of one width")
        self._require(bool(self.values) != bool(self.latent_dim), "values or else a latent")
        if self.latent_dim:
            self._require(self.kv_heads == 1, "one key for a latent")
            self._require(self.latent_dim < self.head_dim, "a latent within the key")
            self._require(self.latent_dim % BLOCK_SIZE == 0, "a latent of whole vectors")
        if self.sinks:
            self._require(self.sinks.scores.shape == (self.heads,), "a sink for each head")
        if self.bias:
            size = self.heads * (2 * self.bias.reach + 1)
            self._require(self.bias.values.shape == (size,), "a bias for each head and distance")
        if self.picks:
            is_plain = not (self.window or self.sinks or self.cap or self.bias or self.latent_dim)
            self._require(self.causal and is_plain, "plain, causal scores beside an indexer")
        if self.sees_whole_runs:
            self._require(self.causal and not self.picks, "plain causality outside of runs")
        return self.heads * self.value_dim, ()

    @property
    def cache_spec(self) -> KvSpec:
        window = self.window if self.causal else None
        return KvSpec(self.kv_heads, self.head_dim, window, self.latent_dim)

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def heads(self) -> int:
        return self.queries.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_dim

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        norms = (self.norms.query, self.norms.key) if self.norms else ()
        sinks = (self.sinks.scores,) if self.sinks else ()
        bias = (self.bias.values,) if self.bias else ()
        return (*norms, *sinks, *bias)


@dataclass(eq=False, repr=False)
class SharedAttention(Op):
    """Attends as an `earlier` op does, to its keys and values, with other queries."""

    queries: Op
    earlier: Attention
    # Takes the place of the earlier op's norm of its queries.
    query_norm: StoredTensor | None = None

    def _shape(self) -> Shape:
        self._require(bool(self.query_norm) == bool(self.earlier.norms), "the earlier op's norms")
        self._require(not self.earlier.picks, "an earlier op that sees all positions")
        return super()._shape()

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.query_norm,) if self.query_norm else ()


@dataclass(eq=False, repr=False)
class CrossAttention(Op):
    """Attends to all `length` rows of an encoder's output. The queries come scaled.

    A sequence's `CrossSource` says where in the cross cache their keys and values are.
    """

    queries: Op
    head_dim: int
    length: int
    # Its number among the decoder's cross-attention layers.
    index: int

    def _shape(self) -> Shape:
        self._require_input_rows()
        self._require(self.queries.width % self.head_dim == 0, "whole heads")
        return self.queries.shape

    @property
    def heads(self) -> int:
        return self.width // self.head_dim

    @staticmethod
    def source_names(index: int) -> tuple[str, str]:
        """Name the encoder's outputs that are a layer's keys and values."""
        return f"keys.{index}", f"values.{index}"
