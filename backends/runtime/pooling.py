"""Which rows of a step make each prompt's vector, and how the vectors leave the step."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from backends.models.ops import PoolingMode
from scheduler.step import Pooled, Slice, SliceResult


def pooled_rows(step: list[Slice], pooling: PoolingMode) -> list[tuple[int, int]]:
    """Return the first row to average, and the end, for each prompt that ends in this step."""
    ranges = []
    end = 0
    for slice_ in step:
        first = end
        end += slice_.end - slice_.start
        if _ends_prompt(slice_):
            by_mode = {"first": (first, first + 1), "last": (end - 1, end), "mean": (first, end)}
            ranges.append(by_mode[pooling])
    return ranges


def pooled_results(step: list[Slice], vectors: Iterable[NDArray[np.float32]]) -> list[SliceResult]:
    """Give a copy of each vector to its slice. `vectors` are in the order of `pooled_rows`."""
    remaining = iter(vectors)
    return [Pooled(next(remaining).copy()) if _ends_prompt(slice_) else [] for slice_ in step]


def _ends_prompt(slice_: Slice) -> bool:
    return slice_.end == slice_.prompt_length
