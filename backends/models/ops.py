"""The operations that the decoder is written in. Each kind of hardware implements them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from backends.weights.tensors import StoredTensor

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")


class Loader(Protocol[Matrix, Vector]):  # type: ignore[misc]
    def matrix(self, stack: Sequence[StoredTensor], bias: StoredTensor | None = None) -> Matrix:
        """Load one matrix of [outputs, inputs], or one for each expert."""

    def vector(self, tensor: StoredTensor) -> Vector: ...


class Ops(Protocol[Rows, Matrix, Vector]):  # type: ignore[misc]
    """`Rows` has one row for each token of the step, which the implementation knows."""

    def embed(self, table: Matrix) -> Rows: ...

    def apply_features(self, rows: Rows, level: int) -> Rows:
        """Bring in one level of media features, for the rows that have them."""

    def norm(self, rows: Rows, weight: Vector) -> Rows: ...

    def linear(self, rows: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows: ...

    def gate(self, gate: Rows, up: Rows) -> Rows:
        """silu(gate) * up"""

    def attention(
        self, layer: int, qkv: Sequence[Rows], qk_norms: tuple[Vector, Vector] | None
    ) -> Rows:
        """Norm and rotate queries and keys, write the cache, then attend from it."""

    def dispatch(self, rows: Rows, router_logits: Rows) -> Rows:
        """A copy of each row for each of its experts; `linear` then uses that expert's matrix."""

    def combine(self, expert_rows: Rows, residual: Rows) -> Rows:
        """Add the weighted outputs of each row's experts to the residual."""
