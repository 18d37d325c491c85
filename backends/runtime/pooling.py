"""Which rows of a step make each prompt's vector, and how the vectors leave the step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from backends.models.ops import PoolingMode
from scheduler.step import Pooled, Slice, SliceResult


class PooledRows(NamedTuple):
    """Rows that become one vector: their weighted sum over a divisor, or their largest."""

    first: int
    end: int
    # The first row's weight, and how much more each next one weighs.
    weight: int = 1
    weight_step: int = 0
    divisor: float = 1.0
    takes_largest: int = 0


def pooled_rows(step: list[Slice], modes: Sequence[PoolingMode]) -> list[PooledRows]:
    """Return the rows of each mode, for each prompt that ends in this step."""
    pooled = []
    end = 0
    for slice_ in step:
        end += slice_.end - slice_.start
        if _ends_prompt(slice_):
            start = min(slice_.context.pooled_from, slice_.end - 1)
            first = end - (slice_.end - start)
            pooled += [_rows_of(mode, first, end, start) for mode in modes]
    return pooled


def _rows_of(mode: PoolingMode, first: int, end: int, first_position: int) -> PooledRows:
    count = end - first
    match mode:
        case "first":
            return PooledRows(first, first + 1)
        case "last":
            return PooledRows(end - 1, end)
        case "max":
            return PooledRows(first, end, takes_largest=1)
        case "mean":
            return PooledRows(first, end, divisor=count)
        case "root_mean":
            return PooledRows(first, end, divisor=math.sqrt(count))
        case "weighted_mean":
            weights = range(first_position + 1, first_position + 1 + count)
            return PooledRows(first, end, weights[0], weight_step=1, divisor=sum(weights))


def pooled_results(step: list[Slice], vectors: Iterable[NDArray[np.float32]]) -> list[SliceResult]:
    """Give a copy of each vector to its slice. `vectors` are in the order of `pooled_rows`."""
    remaining = iter(vectors)
    return [Pooled(next(remaining).copy()) if _ends_prompt(slice_) else [] for slice_ in step]


def _ends_prompt(slice_: Slice) -> bool:
    return slice_.end == slice_.prompt_length
