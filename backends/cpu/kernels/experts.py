"""Mixture of experts: choose each row's experts, group rows by expert, and add the outputs."""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, int32s, int64s, read, round_up, share
from backends.cpu.kernels.rowset import append_groups, row_count
from backends.cpu.kernels.scans import exponentiate, row_peak
from backends.cpu.kernels.selection import select_top
from backends.cpu.kernels.vector import F32, ROW_LANES, Emitter, Float, Int, Pointer


class RouteArguments(NamedTuple):
    rowset: int
    logits: int
    stride: int
    experts: int
    per_row: int
    renormalise: int
    scales: int  # Or 0.
    choices: int
    shares: int


def route(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(RouteArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        count, weights = round_up(a.experts, ROW_LANES), float32s(scratch)
        for row in range(start, stop):
            logits, first = a.logits + row * a.stride, row * a.per_row
            for padding in range(a.experts, count):
                float32s(logits)[padding] = -math.inf
            select_top(tag, logits, count, a.per_row, a.choices + 4 * first)
            chosen = int32s(a.choices + 4 * first)
            peak = row_peak(tag, logits, count)
            total = float(exponentiate(tag, logits, scratch, count, peak, 1.0))
            if a.renormalise:
                total = 0.0
                for index in range(a.per_row):
                    total += weights[chosen[index]]
            for index in range(a.per_row):
                scale = float32s(a.scales)[chosen[index]] if a.scales else 1.0
                float32s(a.shares)[first + index] = weights[chosen[index]] / total * scale

    return kernel


class DispatchArguments(NamedTuple):
    rowset: int
    experts: int
    per_row: int
    choices: int
    expert_rowset: int
    source_rows: int
    places: int


def dispatch(variant: Variant) -> Kernel:
    """A counting sort of all choices by expert."""

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(DispatchArguments, arguments)
        total, choices, cursors = (
            row_count(a.rowset) * a.per_row,
            int32s(a.choices),
            int64s(scratch),
        )
        for expert in range(a.experts):
            cursors[expert] = 0
        for index in range(total):
            cursors[choices[index]] += 1
        first, group = 0, 0
        for expert in range(a.experts):
            end = first + cursors[expert]
            group = append_groups(a.expert_rowset, group, first, end, expert)
            cursors[expert], first = first, end
        int64s(a.expert_rowset)[0] = total
        for index in range(total):
            place = cursors[choices[index]]
            cursors[choices[index]] = place + 1
            int64s(a.places)[index], int64s(a.source_rows)[place] = place, index // a.per_row

    return kernel


@microkernel
def add_scaled(
    e: Emitter,
    variant: Variant,
    base: Pointer,
    source: Pointer,
    factor: Float,
    output: Pointer,
    size: Int,
) -> None:
    with e.loop(0, size, 4 * ROW_LANES) as at:
        values = (source + at).load(F32, ROW_LANES)
        (output + at).store(values.fma(factor, (base + at).load(F32, ROW_LANES)))


class CombineArguments(NamedTuple):
    rowset: int
    per_row: int
    places: int
    shares: int
    expert_outputs: int
    residual: int
    residual_stride: int
    output: int
    stride: int


def combine(variant: Variant) -> Kernel:
    """Adds a row's experts in the order of the router's ranking."""
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(CombineArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for row in range(start, stop):
            base, output = a.residual + row * a.residual_stride, a.output + row * a.stride
            for index in range(row * a.per_row, (row + 1) * a.per_row):
                source = a.expert_outputs + int64s(a.places)[index] * a.stride
                add_scaled(tag, base, source, float32s(a.shares)[index], output, a.stride)
                base = output

    return kernel
