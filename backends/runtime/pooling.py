"""Which rows of a step make each prompt's vector, and how the vectors leave the step."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
            for mode in modes:
                pooled += _rows_of(mode, first, end, start)
    return pooled


def _rows_of(mode: PoolingMode, first: int, end: int, first_position: int) -> list[PooledRows]:
    count = end - first
    match mode:
        case "first":
            return [PooledRows(first, first + 1)]
        case "last":
            return [PooledRows(end - 1, end)]
        case "max":
            return [PooledRows(first, end, takes_largest=1)]
        case "mean":
            return [PooledRows(first, end, divisor=count)]
        case "root_mean":
            return [PooledRows(first, end, divisor=math.sqrt(count))]
        case "weighted_mean":
            weights = range(first_position + 1, first_position + 1 + count)
            return [PooledRows(first, end, weights[0], weight_step=1, divisor=sum(weights))]
        case "each":
            return [PooledRows(row, row + 1) for row in range(first, end)]


def pooled_results(
    step: list[Slice], modes: Sequence[PoolingMode], vectors: NDArray[np.float32]
) -> list[SliceResult]:
    """Give each slice a copy of its vector, or of those of its tokens.

    `vectors` are in the order of `pooled_rows`.
    """
    results: list[SliceResult] = []
    row = 0
    for slice_ in step:
        if not _ends_prompt(slice_):
            results.append([])
        elif "each" in modes:
            results.append(Pooled(vectors[row : row + slice_.prompt_length].copy()))
            row += slice_.prompt_length
        else:
            results.append(Pooled(vectors[row].copy()))
            row += 1
    return results


def _ends_prompt(slice_: Slice) -> bool:
    return slice_.end == slice_.prompt_length
