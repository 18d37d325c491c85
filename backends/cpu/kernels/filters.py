"""llama.cpp's filters. Each sets the logits of the candidates that it drops to -inf.

They weigh candidates at a temperature of 1. `weights` is a row of scratch memory.
"""

from __future__ import annotations

import math

import numpy as np

from backends.cpu.kernels.jit import helper, inlined_helper
from backends.cpu.kernels.memory import float32s
from backends.cpu.kernels.scans import exponentiate, mass_from, mass_within, row_peak

_ONE_AS_BITS = 0x3F800000
_LARGEST_AS_BITS = 0x7F7FFFFF


@inlined_helper
def weigh(tag: str, row: int, weights: int, count: int) -> float:
    """Write each candidate's probability as a share of the best one's, and return their sum."""
    return float(exponentiate(tag, row, weights, count, row_peak(tag, row, count), 1.0))


@inlined_helper
def nucleus_floor(tag: str, weights: int, count: int, mass: float) -> float:
    """Find the largest floor that keeps `mass`, by bisection on its bits: no sort is needed."""
    low = 0
    high = _ONE_AS_BITS
    while low < high:
        middle = (low + high + 1) // 2
        if mass_from(tag, weights, count, np.int32(middle).view(np.float32)) >= mass:
            low = middle
        else:
            high = middle - 1
    return float(np.int32(low).view(np.float32))


@helper
def deviation(row: int, count: int) -> float:
    """Return the standard deviation of the logits that are not banned."""
    logits = float32s(row)
    allowed = 0
    total = 0.0
    for token in range(count):
        if logits[token] > -math.inf:
            allowed += 1
            total += logits[token]
    mean = total / allowed
    squares = 0.0
    for token in range(count):
        if logits[token] > -math.inf:
            squares += (logits[token] - mean) * (logits[token] - mean)
    return math.sqrt(squares / allowed)


@helper
def drop_below(row: int, values: int, count: int, floor: float) -> None:
    """Drop the candidates whose value, a logit or a weight, is under `floor`."""
    for index in range(count):
        if float32s(values)[index] < np.float32(floor):
            float32s(row)[index] = -math.inf


@helper
def _expected_logit(row: int, weights: int, count: int, total: float) -> float:
    moment = 0.0
    for index in range(count):
        if float32s(weights)[index] > 0:
            moment += np.float64(float32s(weights)[index]) * float32s(row)[index]
    return moment / total


@inlined_helper
def keep_typical(tag: str, row: int, weights: int, count: int, share: float) -> None:
    """Keep the candidates whose surprise is nearest to the entropy, until they pass `share`.

    That distance is also the one between a candidate's logit and the expected logit.
    """
    total = weigh(tag, row, weights, count)
    centre = np.float32(_expected_logit(row, weights, count, total))
    low = 0
    high = _LARGEST_AS_BITS
    while low < high:
        middle = (low + high) // 2
        reach = np.int32(middle).view(np.float32)
        if mass_within(tag, row, weights, count, centre, reach) > share * total:
            high = middle
        else:
            low = middle + 1
    for index in range(count):
        if abs(float32s(row)[index] - centre) > np.int32(low).view(np.float32):
            float32s(row)[index] = -math.inf


@helper
def exclude_top_choices(row: int, weights: int, count: int, floor: float) -> None:
    """Of the candidates whose weight reaches `floor`, keep only the least likely."""
    logits = float32s(row)
    least = math.inf
    for index in range(count):
        weight = float32s(weights)[index]
        if weight >= np.float32(floor) and weight > 0:
            least = min(least, logits[index])
    for index in range(count):
        if logits[index] > least:
            logits[index] = -math.inf
