"""Functions that give the same bits on every machine.

Those of the C library, NumPy and torch do not. These rest on decimal arithmetic, or on operations
that IEEE 754 fixes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

# Without traps, a logarithm of zero or an overflow gives infinity, as with floats.
_DECIMAL = Context(prec=30, traps=[])
# A quarter turn as a sum. The first two have so few bits that their multiples are exact.
_QUARTER_TURN = tuple(
    map(float.fromhex, ("0x1.921fb5p0", "0x1.110b46p-26", "0x1.1a62633145c07p-54"))
)
_SERIES_TERMS = 9
# In each quadrant.
_COS_SIGNS = np.array([1, -1, -1, 1])
_SIN_SIGNS = np.array([1, 1, -1, -1])


def log(value: float) -> float:
    return float(_DECIMAL.ln(Decimal(value)))


def exp(value: float) -> float:
    return float(_DECIMAL.exp(Decimal(value)))


def power(base: float, exponent: float) -> float:
    return float(_DECIMAL.power(Decimal(base), Decimal(exponent)))


def inverse_root(value: float) -> float:
    return 1 / math.sqrt(value)


def elementwise(
    function: Callable[[float], float], values: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Apply one of this module's functions to each value. It is too slow for long vectors."""
    return np.array(list(map(function, values.tolist())), np.float32)


def logs(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the logarithms of positive values, by the series of 2 artanh."""
    fractions, exponents = np.frexp(values)
    is_low = fractions < 0.75
    fractions = np.where(is_low, 2 * fractions, fractions)
    ratios = (fractions - 1) / (fractions + 1)
    squares = ratios * ratios
    total = np.zeros_like(values)
    for term in reversed(range(_SERIES_TERMS)):
        total *= squares
        total += 2 / (2 * term + 1)
    return np.asarray(total * ratios + (exponents - is_low) * log(2))


def exps(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return e to the power of each finite value, to nine digits."""
    exponents = np.rint(values / log(2))
    rest = values - exponents * log(2)
    total = np.zeros_like(values)
    for term in reversed(range(_SERIES_TERMS)):
        total *= rest
        total += 1 / math.factorial(term)
    return np.asarray(np.ldexp(total, exponents.astype(np.int32)))


def cos_and_sin(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the cosines and the sines of angles below 2**27."""
    quarter_turns = np.rint(angles * (2 / math.pi))
    rest = angles
    for part in _QUARTER_TURN:
        rest = rest - quarter_turns * part
    square = rest * rest
    cos_of_rest = _series(square, 0)
    sin_of_rest = _series(square, 1) * rest

    quadrant = quarter_turns.astype(np.int64) % 4
    is_odd = quadrant % 2 == 1
    cos = np.where(is_odd, sin_of_rest, cos_of_rest)
    sin = np.where(is_odd, cos_of_rest, sin_of_rest)
    return cos * _COS_SIGNS[quadrant], sin * _SIN_SIGNS[quadrant]


def _series(square: NDArray[np.float64], first_power: int) -> NDArray[np.float64]:
    """Sum Taylor's series of the cosine (first power 0), or of the sine over its angle (1)."""
    total = np.zeros_like(square)
    for term in reversed(range(_SERIES_TERMS)):
        total *= square
        total += (-1) ** term / math.factorial(2 * term + first_power)
    return total
