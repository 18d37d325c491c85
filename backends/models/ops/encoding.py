"""Ops of an encoder, whose rows all belong to one item, such as the patches of a picture."""

from __future__ import annotations

import math
from dataclasses import dataclass

from backends.models.matrix import Matrix
from backends.models.ops.base import Op, Shape
from backends.weights.tensors import StoredTensor


@dataclass(eq=False, repr=False)
class Input(Op):
    """Float rows that the caller supplies under a name."""

    name: str
    columns: int

    def _shape(self) -> Shape:
        return self.columns, ()


@dataclass(eq=False, repr=False)
class FullAttention(Op):
    """Attention in which every row sees all rows, or all of its window. It has no cache."""

    queries: Op
    keys: Op
    values: Op
    head_dim: int
    scale: float
    # Each row's cosines and then sines, which turn dimension i of a head with i + head_dim / 2.
    angles: Op | None = None
    # The first and the last row of each row's window. Windows follow each other and leave no gap.
    windows: Op | None = None

    def _shape(self) -> Shape:
        self._require_input_rows()
        widths = {self.queries.width, self.keys.width, self.values.width}
        self._require(len(widths) == 1, "queries, keys and values of one width")
        self._require(self.queries.width % self.head_dim == 0, "whole heads")
        self._require(self.head_dim % 2 == 0, "heads of an even size")
        if self.angles:
            self._require(self.angles.width == self.head_dim, "angles as wide as a head")
        if self.windows:
            self._require(self.windows.width == 2, "two bounds for a window")
        return self.queries.shape

    @property
    def heads(self) -> int:
        return self.width // self.head_dim


@dataclass(eq=False, repr=False)
class MergeRows(Op):
    """Concatenates every `count` consecutive rows into one row."""

    source: Op
    count: int

    def _shape(self) -> Shape:
        is_in_order = all(isinstance(op, MergeRows) for op in self.source.row_origin)
        self._require(is_in_order, "rows that are neither selected nor dispatched")
        return self.count * self.source.width, (*self.source.row_origin, self)

    @property
    def input_rows_per_row(self) -> int:
        """How many of the graph's input rows one merged row stands for."""
        return math.prod(op.count for op in self.row_origin if isinstance(op, MergeRows))


@dataclass(eq=False, repr=False)
class LookUp(Op):
    """Takes the row of `table` whose number a row holds. A number beyond it takes the nearest."""

    numbers: Op
    table: Matrix

    def _shape(self) -> Shape:
        self._require_input_rows()
        self._require(self.numbers.width == 1, "one number in a row")
        return self.table.inputs, ()

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.table,)


@dataclass(eq=False, repr=False)
class Standardise(Op):
    """Subtracts each column's `mean`, and then multiplies it by its `scale`."""

    source: Op
    mean: StoredTensor
    scale: StoredTensor

    def _shape(self) -> Shape:
        fits = self.mean.shape == self.scale.shape == (self.source.width,)
        self._require(fits, "a mean and a scale as wide as its input")
        return self.source.shape

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return self.mean, self.scale
