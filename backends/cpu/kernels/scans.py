"""Vector passes over a row of logits, whose length is padded with -inf to whole vectors."""

from __future__ import annotations

import math

from llvmlite import ir

from backends.cpu.kernels.jit import Variant, microkernel
from backends.cpu.kernels.vector import (
    F32,
    I32,
    I64,
    ROW_LANES,
    Emitter,
    Float,
    Int,
    Pointer,
    Value,
    Variable,
)


def _at(row: Pointer, index: Int) -> Value:
    return (row + index * 4).load(F32, ROW_LANES)


@microkernel
def row_peak(e: Emitter, variant: Variant, row: Pointer, count: Int) -> Float:
    """Return the largest value, or NaN if there is one."""
    peak = Variable(e.floats(-math.inf))
    broken = Variable(e.floats(0.0))
    with e.loop(0, count, ROW_LANES) as index:
        values = _at(row, index)
        peak.set(values.at_least(peak.get()))
        broken.set(broken.get().where(values.compare("==", values), math.nan))
    return peak.get().largest() + broken.get().total()


@microkernel
def exponentiate(
    e: Emitter,
    variant: Variant,
    row: Pointer,
    output: Pointer,
    count: Int,
    peak: Float,
    scale: Float,
) -> Float:
    """Write exp((row - peak) * scale) and return its sum."""
    total = Variable(e.floats(0.0))
    with e.loop(0, count, ROW_LANES) as index:
        weights = ((_at(row, index) - peak) * scale).exp()
        (output + index * 4).store(weights)
        total.set(total.get() + weights)
    return total.get().total()


@microkernel
def mass_from(e: Emitter, variant: Variant, row: Pointer, count: Int, floor: Float) -> Float:
    """Return the sum of the values that reach `floor`."""
    total = Variable(e.floats(0.0))
    with e.loop(0, count, ROW_LANES) as index:
        values = _at(row, index)
        total.set(total.get() + values.where(values.compare(">=", floor), 0.0))
    return total.get().total()


@microkernel
def mass_within(
    e: Emitter,
    variant: Variant,
    row: Pointer,
    weights: Pointer,
    count: Int,
    centre: Float,
    reach: Float,
) -> Float:
    """Return the sum of the weights whose logits lie within `reach` of `centre`."""
    total = Variable(e.floats(0.0))
    with e.loop(0, count, ROW_LANES) as index:
        offsets = _at(row, index) - centre
        is_near = offsets.at_least(offsets * -1.0).compare("<=", reach)
        total.set(total.get() + _at(weights, index).where(is_near, 0.0))
    return total.get().total()


@microkernel
def count_above(e: Emitter, variant: Variant, row: Pointer, count: Int, floor: Float) -> Int:
    total = Variable(e.lane_numbers() * 0)
    with e.loop(0, count, ROW_LANES) as index:
        total.set(total.get() + _at(row, index).compare(">", floor).convert("zext", I32))
    return total.get().total().convert("sext", I64)


@microkernel
def next_vector_above(
    e: Emitter, variant: Variant, row: Pointer, start: Int, count: Int, floor: Float
) -> Int:
    """Return where the next vector with a value above `floor` starts, or else `count`."""
    with e.loop(start, count, ROW_LANES) as index:
        above = _at(row, index).compare(">", floor).view(ir.IntType(ROW_LANES))
        with e.when(above.compare("!=", 0)):
            e.return_now(index)
    return count
