"""Which rows of a step make the vector of each prompt that ends in it."""

from __future__ import annotations

from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice


def pooled_rows(step: list[Slice], pooling: str) -> list[tuple[SequenceContext, tuple[int, int]]]:
    """Each has the first row to average, and the end."""
    finished, end = [], 0
    for piece in step:
        first, end = end, end + piece.end - piece.start
        if piece.end == piece.prompt_length:
            taken = {"first": (first, first + 1), "last": (end - 1, end), "mean": (first, end)}
            finished.append((piece.context, taken[pooling]))
    return finished
