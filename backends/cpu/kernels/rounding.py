"""Rounds a vector of floats to integers that share one scale."""

from __future__ import annotations

from backends.cpu.kernels.dot import LARGEST_SHORT
from backends.cpu.kernels.vector import I32, ROUNDER, Value

# The dot product of two vectors of this length fits 32 bits, with room for their rounding.
_LONGEST_VECTOR = 46_000.0
SMALLEST_STEP = 1e-30


def rounded(values: Value, step: Value, largest: int) -> Value:
    """Return the nearest number of steps to each value, which is at most `largest`."""
    steps = (values * (step.match(1.0) / step)).at_least(-largest).at_most(largest)
    return ((steps + ROUNDER) - ROUNDER).convert("fptosi", I32)


def nan_if_broken(values: Value) -> Value:
    """Return zero, or NaN if a value is not finite. Added to a scale, it keeps a fault visible."""
    return (values * 0.0).total()


def to_integers(values: Value, largest: int) -> tuple[Value, Value]:
    """Round values to at most `largest` steps, and return those and the size of a step."""
    step = (values.apply("fabs").largest() / largest).at_least(SMALLEST_STEP)
    return rounded(values, step, largest), step + nan_if_broken(values)


def bounded_step(values: Value) -> Value:
    """Return the smallest step with which the values fit 16 bits, and their length is bounded.

    By the Cauchy-Schwarz inequality, no dot product of two such vectors overflows.
    """
    peak = values.apply("fabs").largest().at_least(SMALLEST_STEP)
    # Divided first, so that the squares neither overflow nor vanish.
    relative = values * (peak.match(1.0) / peak)
    length = (relative * relative).total().apply("sqrt")
    return peak * (length / _LONGEST_VECTOR).at_least(1 / LARGEST_SHORT)


def to_bounded_shorts(values: Value) -> tuple[Value, Value]:
    """Round values to steps of `bounded_step`, and return those and the size of a step."""
    step = bounded_step(values)
    return rounded(values, step, LARGEST_SHORT), step + nan_if_broken(values)
