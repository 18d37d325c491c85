"""Matrix products, and the routing of rows to their experts and back."""

from __future__ import annotations

from dataclasses import dataclass

from backends.models.matrix import Matrix
from backends.models.ops.base import Op, Shape
from backends.weights.tensors import StoredTensor


@dataclass(eq=False, repr=False)
class Linear(Op):
    """Multiplies rows by a matrix. With a stack, each dispatched row takes its own expert's."""

    source: Op
    matrix: Matrix
    # Set by fusion: a family writes `+`.
    addend: Op | None = None

    def _shape(self) -> Shape:
        self._require(self.matrix.inputs == self.source.width, "a matrix as wide as its input")
        origin = self.source.row_origin
        experts = len(self.matrix.stack)
        if experts > 1:
            last = origin[-1] if origin else None
            is_routed = isinstance(last, ExpertDispatch) and last.scores.width == experts
            self._require(is_routed, f"rows that are dispatched among its {experts} experts")
        return self.matrix.outputs, origin

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


@dataclass(eq=False, repr=False)
class ExpertDispatch(Op):
    """Copies each row for each of the `per_row` experts that score best."""

    source: Op
    scores: Op
    per_row: int
    # Whether the softmax of the scores is taken over the chosen experts alone.
    renormalise: bool
    # A factor on each expert's routing weight.
    scales: StoredTensor | None = None

    def _shape(self) -> Shape:
        self._require(self.scores.row_origin == self.source.row_origin, "scores for each row")
        self._require(0 < self.per_row <= self.scores.width, "enough experts to choose from")
        return self.source.width, (*self.source.row_origin, self)

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.scales,) if self.scales else ()


@dataclass(eq=False, repr=False)
class Combine(Op):
    """Undoes a dispatch: adds up each row's copies, weighted by the softmax of their scores."""

    source: Op
    dispatch: ExpertDispatch
    # Set by fusion: a family writes `+`.
    addend: Op | None = None

    def _shape(self) -> Shape:
        self._require(
            self.source.row_origin == self.dispatch.row_origin, "the rows of its dispatch"
        )
        return self.source.width, self.source.row_origin[:-1]
