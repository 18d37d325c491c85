"""What every op is, and the ops that shape a graph rather than a layer."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from backends.models.matrix import Matrix
from backends.weights.tensors import StoredTensor

PoolingMode = Literal["first", "last", "mean"]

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
    def matrices(self) -> tuple[Matrix, ...]:
        return ()

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        """All of its weights, except the biases of its matrices."""
        return tuple(tensor for matrix in self.matrices for tensor in matrix.stack)

    def on(self, inputs: Mapping[str, Any], **settings: Any) -> Self:
        """The same operation on other inputs."""
        return replace(self, **inputs, **settings)

    def __add__(self, other: Op) -> Op:
        return Add(self, other)


# A width, and the `Select` and `Dispatch` ops that made these rows out of the step's tokens.
Shape = tuple[int, tuple[Op, ...]]


@dataclass(eq=False, repr=False)
class Add(Op):
    left: Op
    right: Op


@dataclass(eq=False, repr=False)
class SumOverRanks(Op):
    """Adds up the parts that tensor-parallel ranks hold. A lone process holds the whole."""

    source: Op

    def _shape(self) -> Shape:
        selected = any(isinstance(each, Select) for each in self.source.rows)
        self._require(not selected, "rows that every rank has, and only the first one selects")
        return self.source.shape


@dataclass(eq=False, repr=False)
class Select(Op):
    """The rows whose logits are wanted. What follows may run several times in a step."""

    source: Op
    # If set, each prompt gives one row instead, and the decoder's result is no logits.
    pooling: PoolingMode | None = None

    def _shape(self) -> Shape:
        self._require(not self.source.rows, "one row for each token")
        return self.source.width, (self,)
