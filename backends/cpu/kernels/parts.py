"""Kernels that work on the equal parts of a row, or move its columns. None writes the padding.

LLVM vectorises their plain loops, in which no sum has a choice of order.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from backends.cpu.kernels.elementwise import sigmoid_of
from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
from backends.cpu.kernels.memory import float32s, int32s, read, share
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.vector import F32, ROW_LANES, Emitter, Float, Int, Pointer, Variable


class PartArguments(NamedTuple):
    rowset: int
    source: int
    source_stride: int
    output: int
    output_stride: int
    parts: int
    # The columns of one of the source's parts.
    size: int
    # A second input, with the columns of its parts. With a stride of 0, it is a weight.
    other: int = 0
    other_stride: int = 0
    other_size: int = 0
    epsilon: float = 0.0


@helper
def _row(args: PartArguments, row: int) -> tuple[int, int, int]:
    """Return the addresses of a row in the source, the other input and the output."""
    source = args.source + row * args.source_stride
    return source, args.other + row * args.other_stride, args.output + row * args.output_stride


@helper
def _copy(source: int, target: int, count: int) -> None:
    for index in range(count):
        float32s(target)[index] = float32s(source)[index]


def columns(variant: Variant) -> Kernel:
    """Build the kernel that takes the columns which the other input lists."""

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PartArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source, order, output = _row(args, row)
            for index in range(args.other_size):
                float32s(output)[index] = float32s(source)[int32s(order)[index]]

    return kernel


def concat(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PartArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            left, right, output = _row(args, row)
            for part in range(args.parts):
                target = output + 4 * part * (args.size + args.other_size)
                _copy(left + 4 * part * args.size, target, args.size)
                _copy(right + 4 * part * args.other_size, target + 4 * args.size, args.other_size)

    return kernel


def add_parts(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PartArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source, _, output = _row(args, row)
            _copy(source, output, args.size)
            for part in range(1, args.parts):
                values = float32s(source + 4 * part * args.size)
                for index in range(args.size):
                    float32s(output)[index] += values[index]

    return kernel


def part_totals(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PartArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source, _, output = _row(args, row)
            for part in range(args.parts):
                total = 0.0
                for index in range(part * args.size, (part + 1) * args.size):
                    total += float32s(source)[index]
                float32s(output)[part] = total

    return kernel


def gate_parts(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PartArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source, gates, output = _row(args, row)
            for part in range(args.parts):
                factor = sigmoid_of(tag, float32s(gates)[part])
                for index in range(part * args.size, (part + 1) * args.size):
                    float32s(output)[index] = float32s(source)[index] * factor

    return kernel


@microkernel
def sum_of_squares(e: Emitter, variant: Variant, source: Pointer, vectors: Int) -> Float:
    squares = Variable(e.floats(0.0))
    with e.loop(0, vectors) as index:
        values = (source + index * (4 * ROW_LANES)).load(F32, ROW_LANES)
        squares.add_product(values, values)
    return squares.get().total()


def norm_parts(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PartArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        vectors = args.size // ROW_LANES
        for row in range(start, stop):
            source, weight, output = _row(args, row)
            values = float32s(source)
            for first in range(0, args.parts * args.size, args.size):
                squares = float(sum_of_squares(tag, source + 4 * first, vectors))
                for index in range(first + vectors * ROW_LANES, first + args.size):
                    squares += values[index] * values[index]
                factor = np.float32(1 / np.sqrt(squares / args.size + args.epsilon))
                for index in range(first, first + args.size):
                    float32s(output)[index] = values[index] * factor * float32s(weight)[index]

    return kernel
