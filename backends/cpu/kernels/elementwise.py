"""Kernels that work on one value at a time. Each keeps the zeros that pad a row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, read, share
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.vector import F32, ROW_LANES, Emitter, Float, Int, Pointer, Value

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def _gelu(x: Value) -> Value:
    return x.times_sigmoid((x * x).fma(0.044715 * _GELU_SLOPE, _GELU_SLOPE) * x)


def _exact_gelu(x: Value) -> Value:
    """Use formula 7.1.26 of Abramowitz and Stegun, whose error function is within 1.5e-7."""
    size = x.apply("fabs")
    t = x.match(1.0) / size.fma(0.3275911 / math.sqrt(2), 1.0)
    series = x.match(1.061405429 / 2)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = series.fma(t, coefficient / 2)
    return (size * -1.0).fma(series * t * (x * x * -0.5).exp(), x.at_least(0.0))


def _clamped(gate: Value, up: Value, slope: Value, limit: Value) -> Value:
    low = gate.at_most(limit)
    result = low.times_sigmoid(low * slope) * (up.at_most(limit).at_least(limit * -1.0) + 1.0)
    return _unless_broken(result, gate + up)


def capped(x: Value, cap: Value) -> Value:
    return _unless_broken(((x * 2.0 / cap).sigmoid() * 2.0 - 1.0) * cap, x)


def _signed_root(x: Value, least: Value) -> Value:
    root = x.apply("fabs").at_least(least).apply("sqrt").apply("copysign", x)
    return _unless_broken(root.where(x.compare("!=", 0.0), 0.0), x)


def _cut_off(x: Value, low: Value, high: Value) -> Value:
    return _unless_broken(x.at_least(low).at_most(high), x)


def _unless_broken(result: Value, source: Value) -> Value:
    """Return the result, or NaN where the source is not finite, which clamping would hide."""
    return source.fma(0.0, result)


# Each takes the left and the right values, a factor and a limit. After `add` come the activations
# of a `Gate`, by their names, and then the functions of one input.
FUNCTIONS: dict[str, Callable[[Value, Value, Value, Value], Value]] = {
    "add": lambda left, right, factor, limit: left + right,
    "identity": lambda left, right, factor, limit: left * right,
    "silu": lambda left, right, factor, limit: left.times_sigmoid(left) * right,
    "gelu": lambda left, right, factor, limit: _gelu(left) * right,
    "erf_gelu": lambda left, right, factor, limit: _exact_gelu(left) * right,
    "relu": lambda left, right, factor, limit: _unless_broken(left.at_least(0.0), left) * right,
    "sigmoid": lambda left, right, factor, limit: right.times_sigmoid(left),
    "clamped": _clamped,
    "tanh_gelu": lambda left, right, factor, limit: _gelu(left),
    "exact_gelu": lambda left, right, factor, limit: _exact_gelu(left),
    "scale": lambda left, right, factor, limit: left * factor,
    "cap": lambda left, right, factor, limit: capped(left, limit),
    "clamp": lambda left, right, factor, limit: _cut_off(left, factor, limit),
    "signed_root": lambda left, right, factor, limit: _signed_root(left, limit),
}


@microkernel
def combine_values(
    e: Emitter,
    variant: Variant,
    left: Pointer,
    right: Pointer,
    output: Pointer,
    size: Int,
    factor: Float,
    limit: Float,
) -> None:
    with e.loop(0, size, 4 * ROW_LANES) as at:
        first = (left + at).load(F32, ROW_LANES)
        second = (right + at).load(F32, ROW_LANES)
        (output + at).store(FUNCTIONS[variant.function](first, second, factor, limit))


class PairArguments(NamedTuple):
    rowset: int
    left: int
    right: int
    output: int
    stride: int
    factor: float
    limit: float


def pairwise(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PairArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        at = start * args.stride
        size = (stop - start) * args.stride
        combine_values(
            tag, args.left + at, args.right + at, args.output + at, size, args.factor, args.limit
        )

    return kernel


@microkernel
def sigmoid_of(e: Emitter, variant: Variant, value: Float) -> Float:
    return value.sigmoid()


class SigmoidArguments(NamedTuple):
    rowset: int
    source: int
    output: int
    stride: int
    width: int


def sigmoid(variant: Variant) -> Kernel:
    """Build a kernel that stops at a row's width, since it would turn the padding into 0.5."""
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(SigmoidArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source = float32s(args.source + row * args.stride)
            output = float32s(args.output + row * args.stride)
            for column in range(args.width):
                output[column] = sigmoid_of(tag, source[column])

    return kernel
