"""Matrix products, and the routing of rows to their experts and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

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
    def is_adaptable(self) -> bool:
        """Whether a request's adapter can add to it. Neither experts nor the LM head are."""
        return self.matrix.origin is not None and not self.row_origin

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


@dataclass(eq=False, repr=False)
class HeadLinear(Op):
    """Multiplies each head of a row by its own matrix of the stack."""

    # The sizes of a head, before and after, are multiples of this.
    SIZE_STEP: ClassVar[int] = 32

    source: Op
    matrix: Matrix

    def _shape(self) -> Shape:
        matrix = self.matrix
        self._require_input_rows()
        self._require(self.heads * matrix.inputs == self.source.width, "a matrix for each head")
        sizes = matrix.inputs, matrix.outputs
        self._require(all(size % self.SIZE_STEP == 0 for size in sizes), "heads of whole blocks")
        self._require(matrix.bias is None, "a matrix without a bias")
        return self.heads * matrix.outputs, ()

    @property
    def heads(self) -> int:
        return len(self.matrix.stack)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.matrix,)


@dataclass(frozen=True)
class SigmoidRouting:
    """Weighs each expert by the sigmoid of its score, in place of a softmax."""

    # Added to the weights for choosing among them, and for nothing else.
    bias: StoredTensor
    # Experts are chosen from the `kept_groups` whose two best add up to the most.
    groups: int = 1
    kept_groups: int = 1
    # Added to the total that renormalises the weights.
    epsilon: float = 1e-20


@dataclass(eq=False, repr=False)
class ExpertDispatch(Op):
    """Copies each row for each of the `per_row` experts that score best.

    Of experts or groups with equal scores, the first one wins.
    """

    source: Op
    scores: Op
    per_row: int
    # Whether the routing weights of the chosen experts are made to add up to one.
    renormalise: bool
    # A factor on each expert's routing weight.
    scales: StoredTensor | None = None
    sigmoid: SigmoidRouting | None = None

    def _shape(self) -> Shape:
        self._require(self.scores.row_origin == self.source.row_origin, "scores for each row")
        candidates = self.scores.width
        if self.sigmoid:
            self._require_parts(self.sigmoid.groups, self.scores)
            group_size = candidates // self.sigmoid.groups
            self._require(self.sigmoid.groups == 1 or group_size > 1, "two experts in a group")
            candidates = min(candidates, group_size * self.sigmoid.kept_groups)
        self._require(0 < self.per_row <= candidates, "enough experts to choose from")
        return self.source.width, (*self.source.row_origin, self)

    @property
    def tensors(self) -> tuple[StoredTensor, ...]:
        bias = self.sigmoid.bias if self.sigmoid else None
        return tuple(filter(None, (self.scales, bias)))


@dataclass(eq=False, repr=False)
class Combine(Op):
    """Undoes a dispatch: adds up each row's copies, each times its routing weight."""

    source: Op
    dispatch: ExpertDispatch
    # Set by fusion: a family writes `+`.
    addend: Op | None = None

    def _shape(self) -> Shape:
        self._require(
            self.source.row_origin == self.dispatch.row_origin, "the rows of its dispatch"
        )
        return self.source.width, self.source.row_origin[:-1]
