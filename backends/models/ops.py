"""The operations that models are written in. Making one computes nothing: a model is a graph of
them, which each runner carries out in its own way.

An op stands for its result, which is float rows of one width. Any op takes any op's result. What
has no meaning, such as a sum of two widths, raises `ValueError` where it is written.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from backends.models.matrix import Matrix
from backends.models.rope import Rope
from backends.weights.tensors import StoredTensor

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Op:
    """Its inputs are those of its fields that are ops."""

    def __post_init__(self) -> None:
        self.inputs = {name: each for name, each in vars(self).items() if isinstance(each, Op)}
        # Ops run in the order in which they were made.
        self.serial = next(_serials)
        self.width, self.rows = self._shape()

    def _shape(self) -> Shape:
        """Check the inputs. By default they all have one shape, and so has the result."""
        first, *others = self.inputs.values()
        self._require(all(each.shape == first.shape for each in others), "inputs of one shape")
        return first.shape

    def _require(self, holds: object, what: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__} needs {what}")

    @property
    def shape(self) -> Shape:
        return self.width, self.rows

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        """Its weights, short of biases."""
        return ()

    def on(self, inputs: Mapping[str, Any], **settings: Any) -> Self:
        """The same operation on other inputs."""
        return replace(self, **inputs, **settings)

    def __add__(self, other: Op) -> Op:
        return Add(self, other)


# A width, and the `Select` and `Dispatch` ops that made these rows out of the step's tokens.
Shape = tuple[int, tuple[Op, ...]]


@dataclass(eq=False, repr=False)
class Embed(Op):
    """One row for each token of the step."""

    table: Matrix

    def _shape(self) -> Shape:
        return self.table.inputs, ()

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.table.stack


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
class Linear(Op):
    """With a stack of matrices, each dispatched row takes its own expert's."""

    source: Op
    matrix: Matrix
    # Set by fusion: a family writes `+`.
    addend: Op | None = None

    def _shape(self) -> Shape:
        rows, count = self.source.rows, len(self.matrix.stack)
        self._require(self.matrix.inputs == self.source.width, "a matrix as wide as its input")
        if count > 1:
            fits = rows and isinstance(rows[-1], Dispatch) and rows[-1].scores.width == count
            self._require(fits, f"rows that are dispatched among its {count} experts")
        return self.matrix.outputs, rows

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.matrix.stack


@dataclass(eq=False, repr=False)
class Add(Op):
    left: Op
    right: Op


@dataclass(eq=False, repr=False)
class Gate(Op):
    """silu(gate) * up"""

    gate: Op
    up: Op


@dataclass(eq=False, repr=False)
class SumOverRanks(Op):
    """Adds up the parts that tensor-parallel ranks hold. A lone process holds the whole."""

    source: Op

    def _shape(self) -> Shape:
        selected = any(isinstance(each, Select) for each in self.source.rows)
        self._require(not selected, "rows that every rank has, and only the first one selects")
        return self.source.shape


@dataclass(frozen=True)
class HeadNorms:
    query: StoredTensor
    key: StoredTensor
    epsilon: float


@dataclass(eq=False, repr=False)
class Attention(Op):
    """Causal attention. Its state is the keys and values of each position, in the KV cache.
    Queries and keys are normed and then rotated, if it has `norms` and a `rope`."""

    queries: Op
    keys: Op
    values: Op
    head_dim: int
    scale: float
    rope: Rope | None
    # How many positions a query sees, its own among them.
    window: int | None = None
    norms: HeadNorms | None = None

    def _shape(self) -> Shape:
        self._require(not any(each.rows for each in self.inputs.values()), "a row for each token")
        self._require(self.keys.width == self.values.width, "keys and values of one width")
        whole = not (self.keys.width % self.head_dim or self.queries.width % self.keys.width)
        self._require(whole, "whole heads, and as many queries for each key")
        self._require(not self.rope or self.rope.width == self.head_dim, "a rope for whole heads")
        return self.queries.shape

    @property
    def heads(self) -> int:
        return self.queries.width // self.head_dim

    @property
    def kv_heads(self) -> int:
        return self.keys.width // self.head_dim

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.norms.query, self.norms.key) if self.norms else ()


@dataclass(eq=False, repr=False)
class Dispatch(Op):
    """A copy of each row for each of the `per_row` experts that score best."""

    source: Op
    scores: Op
    per_row: int
    # Whether the softmax of the scores is taken over the chosen experts alone.
    renormalise: bool

    def _shape(self) -> Shape:
        self._require(self.scores.rows == self.source.rows, "scores for each row")
        self._require(0 < self.per_row <= self.scores.width, "enough experts to choose from")
        return self.source.width, (*self.source.rows, self)


@dataclass(eq=False, repr=False)
class Combine(Op):
    """Undoes a dispatch: adds up each row's copies, weighted by the softmax of their scores."""

    source: Op
    dispatch: Dispatch
    # Set by fusion: a family writes `+`.
    addend: Op | None = None

    def _shape(self) -> Shape:
        self._require(self.source.rows == self.dispatch.rows, "the rows of its dispatch")
        return self.source.width, self.source.rows[:-1]


@dataclass(eq=False, repr=False)
class Select(Op):
    """The rows whose logits are wanted. What follows may run several times in a step."""

    source: Op

    def _shape(self) -> Shape:
        self._require(not self.source.rows, "one row for each token")
        return self.source.width, (self,)
