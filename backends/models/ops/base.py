"""The base class of ops, and the ops that shape a graph rather than a layer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from backends.models.matrix import Matrix
from backends.weights.tensors import StoredTensor

# `root_mean` divides the sum by the root of the count. `weighted_mean` weighs rows by 1, 2, 3, ...
PoolingMode = Literal["first", "last", "mean", "max", "root_mean", "weighted_mean", "each"]

_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Op:
    """One operation, which also stands for its result. Its inputs are its fields that are ops."""

    def __post_init__(self) -> None:
        self.inputs = {name: value for name, value in vars(self).items() if isinstance(value, Op)}
        # Ops run in the order in which they were made.
        self.serial = next(_serials)
        self.width, self.row_origin = self._shape()

    def _shape(self) -> Shape:
        """Check the inputs, and return the result's shape. By default all shapes are equal."""
        first, *others = self.inputs.values()
        self._require(all(other.shape == first.shape for other in others), "inputs of one shape")
        return first.shape

    def _require(self, holds: object, what: str) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__} needs {what}")

    def _require_input_rows(self) -> None:
        has_other_rows = any(source.row_origin for source in self.inputs.values())
        self._require(not has_other_rows, "a row for each token")

    def _require_parts(self, parts: int, *sources: Op) -> None:
        self._require(all(source.width % parts == 0 for source in sources), "parts of one width")

    @property
    def shape(self) -> Shape:
        return self.width, self.row_origin

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return ()

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        """The op's weights, except the biases of its matrices."""
        return tuple(tensor for matrix in self.matrices for tensor in matrix.stack)

    def with_inputs(self, inputs: Mapping[str, Any], **settings: Any) -> Self:
        """Return the same operation on other inputs, or with other settings."""
        return replace(self, **inputs, **settings)

    def __add__(self, other: Op) -> Op:
        return Add(self, other)


# A width and a row origin: the `Select`, `ExpertDispatch` and `MergeRows` ops that made these
# rows out of the graph's input rows. Two results with one origin have the same rows in order.
Shape = tuple[int, tuple[Op, ...]]


@dataclass(eq=False, repr=False)
class Add(Op):
    left: Op
    right: Op


@dataclass(eq=False, repr=False)
class SumOverRanks(Op):
    """Adds up the parts that tensor-parallel ranks hold: an all-reduce."""

    source: Op

    def _shape(self) -> Shape:
        selected = any(isinstance(op, Select) for op in self.source.row_origin)
        self._require(not selected, "rows that every rank has, and only the first one selects")
        return self.source.shape


@dataclass(eq=False, repr=False)
class Select(Op):
    """Picks the rows whose logits are wanted. The ops after it may run several times a step."""

    source: Op
    # With any, each prompt gives one row instead, in which these vectors lie side by side.
    # "each" stands alone, and keeps a row for each token.
    pooling: tuple[PoolingMode, ...] = ()

    def _shape(self) -> Shape:
        self._require_input_rows()
        return self.source.width * max(1, len(self.pooling)), (self,)
