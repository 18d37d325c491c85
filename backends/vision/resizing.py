"""Resizes pictures to the same bytes on every machine.

It uses Pillow's filters and fixed-point sums, which models were trained with. Pillow itself takes
`sin` from the C library, and its compiler may fuse a product with a sum, so its filter weights can
differ between machines. Here they come from operations that IEEE 754 fixes.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from backends.vision.tiles import Pixels

F = TypeVar("F", bound=Callable[..., Any])

_FRACTION_BITS = 22
_ONE = 1 << _FRACTION_BITS
# Bounds the memory of the filter weights, however long and thin a picture is.
_OUTPUTS_AT_ONCE = 256
# Taylor's series of sin(x) / x in the square of x, highest power first.
_SINE_SERIES = tuple((-1) ** term / math.factorial(2 * term + 1) for term in reversed(range(12)))


class Filter(enum.IntEnum):
    """The numbers are Pillow's, which `resample` holds in a processor's config."""

    LANCZOS = 1
    BILINEAR = 2
    BICUBIC = 3


# How far a filter reaches to either side, in pixels of the smaller picture.
_SUPPORT = {Filter.LANCZOS: 3, Filter.BILINEAR: 1, Filter.BICUBIC: 2}


def resize(pixels: Pixels, height: int, width: int, kind: Filter) -> Pixels:
    """Return the picture at another size. Each axis is filtered in turn and rounded to bytes."""
    old_height, old_width, _ = pixels.shape
    # The order shows in the rounding. Pillow starts with the height if that shrinks much more.
    if old_height - height > max(0, 2 * (old_width - width)):
        pixels = _resize_axis(pixels, 0, height, kind)
    pixels = _resize_axis(pixels, 1, width, kind)
    return _resize_axis(pixels, 0, height, kind)


def _resize_axis(pixels: Pixels, axis: int, length: int, kind: Filter) -> Pixels:
    old_length = pixels.shape[axis]
    if length == old_length:
        return pixels
    # One type of array, so that each loop is compiled once.
    source = np.ascontiguousarray(pixels).view()
    source.flags.writeable = False
    shape = list(source.shape)
    shape[axis] = length
    resized = np.empty(shape, np.uint8)
    convolve = _convolve_rows if axis == 0 else _convolve_columns
    for first in range(0, length, _OUTPUTS_AT_ONCE):
        count = min(_OUTPUTS_AT_ONCE, length - first)
        taps = _filter_taps(kind.value, _SUPPORT[kind], old_length, length, first, count)
        convolve(source, resized, first, *taps)
    return resized


def _compiled(function: F) -> F:
    # Without `fastmath`, numba neither fuses nor reorders floating-point operations.
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # No cache folder is writable.
        return cast(F, numba.njit(**options)(function))


@_compiled
def _sinc(x: float) -> float:
    if x == 0:
        return 1.0
    half_turns = math.floor(x + 0.5)
    angle = (x - half_turns) * math.pi
    series = 0.0
    for coefficient in _SINE_SERIES:
        series = series * (angle * angle) + coefficient
    sine = -angle * series if half_turns % 2 else angle * series
    return sine / (x * math.pi)


@_compiled
def _filter_weight(kind: int, distance: float) -> float:
    x = abs(distance)
    if kind == Filter.LANCZOS.value:
        return _sinc(x) * _sinc(x / 3) if x < 3 else 0.0
    if kind == Filter.BILINEAR.value:
        return max(0.0, 1 - x)
    # Keys' cubic, with a = -0.5.
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return (((x - 5) * x + 8) * x - 4) * -0.5 if x < 2 else 0.0


@_compiled
def _filter_taps(
    kind: int, support: int, old_length: int, length: int, first: int, count: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32]]:
    """Return where the inputs of some outputs start and end, and their fixed-point weights."""
    scale = old_length / length
    stretch = max(scale, 1.0)
    reach = support * stretch
    most_taps = 2 * math.ceil(reach) + 1
    starts = np.empty(count, np.int64)
    ends = np.empty(count, np.int64)
    weights = np.empty((count, most_taps), np.int32)
    exact = np.empty(most_taps, np.float64)
    for output in range(count):
        centre = (first + output + 0.5) * scale
        start = max(0, int(centre - reach + 0.5))
        end = min(old_length, int(centre + reach + 0.5))
        total = 0.0
        for tap in range(end - start):
            exact[tap] = _filter_weight(kind, (start + tap - centre + 0.5) * (1 / stretch))
            total += exact[tap]
        for tap in range(end - start):
            weight = exact[tap] / total * _ONE
            weights[output, tap] = int(weight + math.copysign(0.5, weight))
        starts[output] = start
        ends[output] = end
    return starts, ends, weights


@_compiled
def _to_byte(total: int) -> int:
    return min(255, max(0, (total + _ONE // 2) >> _FRACTION_BITS))


@_compiled
def _convolve_columns(
    source: Pixels,
    target: Pixels,
    first: int,
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    weights: NDArray[np.int32],
) -> None:
    for row in range(len(source)):
        for output in range(len(starts)):
            inputs = source[row, starts[output] : ends[output]]
            red = green = blue = 0
            for tap in range(len(inputs)):
                weight = weights[output, tap]
                red += weight * inputs[tap, 0]
                green += weight * inputs[tap, 1]
                blue += weight * inputs[tap, 2]
            target[row, first + output, 0] = _to_byte(red)
            target[row, first + output, 1] = _to_byte(green)
            target[row, first + output, 2] = _to_byte(blue)


@_compiled
def _convolve_rows(
    source: Pixels,
    target: Pixels,
    first: int,
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    weights: NDArray[np.int32],
) -> None:
    source_rows = source.reshape(len(source), -1)
    target_rows = target.reshape(len(target), -1)
    totals = np.empty(source_rows.shape[1], np.int32)
    for output in range(len(starts)):
        totals[:] = 0
        for tap in range(ends[output] - starts[output]):
            weight = weights[output, tap]
            values = source_rows[starts[output] + tap]
            for index in range(len(totals)):
                totals[index] += weight * values[index]
        resized = target_rows[first + output]
        for index in range(len(totals)):
            resized[index] = _to_byte(totals[index])
