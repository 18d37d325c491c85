"""Matrix products, and the way of rows to their experts and back."""

from __future__ import annotations

from dataclasses import dataclass

from backends.models.matrix import Matrix
from backends.models.ops.base import Op, Shape
from backends.weights.tensors import StoredTensor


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
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


@dataclass(eq=False, repr=False)
class Dispatch(Op):
    """A copy of each row for each of the `per_row` experts that score best."""

    source: Op
    scores: Op
    per_row: int
    # Whether the softmax of the scores is taken over the chosen experts alone.
    renormalise: bool
    # A factor on each expert's share.
    scales: StoredTensor | None = None

    def _shape(self) -> Shape:
        self._require(self.scores.rows == self.source.rows, "scores for each row")
        self._require(0 < self.per_row <= self.scores.width, "enough experts to choose from")
        return self.source.width, (*self.source.rows, self)

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.scales,) if self.scales else ()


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
