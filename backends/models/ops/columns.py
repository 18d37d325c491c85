"""Ops that rearrange a row's columns, or add them up. A row's parts are equally wide."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backends.models.ops.base import Op, Shape


@dataclass(eq=False, repr=False)
class Columns(Op):
    """Takes the columns that `order` lists. It may list one several times."""

    source: Op
    order: NDArray[np.int32]

    def _shape(self) -> Shape:
        are_inside = 0 <= self.order.min() <= self.order.max() < self.source.width
        self._require(are_inside, "columns that its input has")
        return len(self.order), self.source.row_origin


def repeated(rows: Op, count: int) -> Op:
    """Return rows of `count` parts, each a copy of the given row."""
    return Columns(rows, np.tile(np.arange(rows.width, dtype=np.int32), count))


@dataclass(eq=False, repr=False)
class Concat(Op):
    """Puts each part of `right` after the same part of `left`."""

    left: Op
    right: Op
    parts: int = 1

    def _shape(self) -> Shape:
        self._require(self.left.row_origin == self.right.row_origin, "inputs with the same rows")
        self._require_parts(self.parts, self.left, self.right)
        return self.left.width + self.right.width, self.left.row_origin


@dataclass(eq=False, repr=False)
class AddParts(Op):
    """Adds a row's parts to each other, from first to last."""

    source: Op
    parts: int

    def _shape(self) -> Shape:
        self._require_parts(self.parts, self.source)
        return self.source.width // self.parts, self.source.row_origin


@dataclass(eq=False, repr=False)
class PartTotals(Op):
    """Gives one value for each part of a row: the sum of its columns."""

    source: Op
    parts: int

    def _shape(self) -> Shape:
        self._require_parts(self.parts, self.source)
        return self.parts, self.source.row_origin
