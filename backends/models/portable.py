"""Functions that give the same bits on every machine, which those of the C library, NumPy and
torch do not. They rest on decimal arithmetic, or on operations that IEEE 754 fixes."""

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


def log(value: float) -> float:
    return float(_DECIMAL.ln(Decimal(value)))


def exp(value: float) -> float:
    return float(_DECIMAL.exp(Decimal(value)))


def power(base: float, exponent: float) -> float:
    return float(_DECIMAL.power(Decimal(base), Decimal(exponent)))


def inverse_root(value: float) -> float:
    return 1 / math.sqrt(value)


def each(function: Callable[[float], float], values: NDArray[np.float32]) -> NDArray[np.float32]:
    """For short vectors."""
    return np.array(list(map(function, values.tolist())), np.float32)


def cos_and_sin(angles: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Of angles below 2**27."""
    quarters, rest = np.rint(angles * (2 / math.pi)), angles
    for part in _QUARTER_TURN:
        rest = rest - quarters * part
    square = rest * rest
    cos, sin = _series(square, 0), _series(square, 1) * rest
    turns = quarters.astype(np.int64)
    is_odd = turns & 1 == 1
    cos, sin = np.where(is_odd, sin, cos), np.where(is_odd, cos, sin)
    return cos * (1 - (turns + 1 & 2)), sin * (1 - (turns & 2))


def _series(square: NDArray[np.float64], first_power: int) -> NDArray[np.float64]:
    total = np.zeros_like(square)
    for term in reversed(range(_SERIES_TERMS)):
        total *= square
        total += (-1) ** term / math.factorial(2 * term + first_power)
    return total
