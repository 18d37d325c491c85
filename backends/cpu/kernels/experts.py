"""Mixture of experts: choose each row's experts, group rows by expert, and add the outputs."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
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
    routing_weights: int
    # These are for a router with a sigmoid.
    bias: int = 0
    groups: int = 1
    kept_groups: int = 1
    epsilon: float = 0.0


@helper
def _keep_best_groups(args: RouteArguments, row: int, scratch: int) -> None:
    """Rule out the experts of all groups but those whose two best scores add up to the most."""
    scores = float32s(row)
    totals = float32s(scratch)
    size = args.experts // args.groups
    for group in range(args.groups):
        best = second = np.float32(-math.inf)
        for expert in range(group * size, (group + 1) * size):
            second = max(second, min(best, scores[expert]))
            best = max(best, scores[expert])
        totals[group] = best + second
    for group in range(args.groups):
        rank = 0
        for other in range(args.groups):
            wins_tie = totals[other] == totals[group] and other < group
            rank += totals[other] > totals[group] or wins_tie
        if rank >= args.kept_groups:
            for expert in range(group * size, (group + 1) * size):
                scores[expert] = -math.inf


@microkernel
def add_sigmoids(
    e: Emitter, variant: Variant, logits: Pointer, bias: Pointer, sigmoids: Pointer, count: Int
) -> None:
    """Write the sigmoid of each logit, and replace the logit by that plus its bias."""
    with e.loop(0, count * 4, 4 * ROW_LANES) as at:
        values = (logits + at).load(F32, ROW_LANES).sigmoid()
        (sigmoids + at).store(values)
        (logits + at).store(values + (bias + at).load(F32, ROW_LANES))


def route(variant: Variant) -> Kernel:
    """Build the kernel that picks each row's experts, and gives each its routing weight."""
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(RouteArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        count = round_up(args.experts, ROW_LANES)
        weights = float32s(scratch)
        for row in range(start, stop):
            logits = args.logits + row * args.stride
            first = row * args.per_row
            if args.bias:
                add_sigmoids(tag, logits, args.bias, scratch, count)
            if args.kept_groups < args.groups:
                _keep_best_groups(args, logits, scratch + args.stride)
            for padding in range(args.experts, count):
                float32s(logits)[padding] = -math.inf
            select_top(tag, logits, count, args.per_row, args.choices + 4 * first)
            chosen = int32s(args.choices + 4 * first)
            total = 1.0
            if not args.bias:
                peak = row_peak(tag, logits, count)
                total = float(exponentiate(tag, logits, scratch, count, peak, 1.0))
            if args.renormalise:
                total = args.epsilon
                for index in range(args.per_row):
                    total += weights[chosen[index]]
            for index in range(args.per_row):
                scale = float32s(args.scales)[chosen[index]] if args.scales else 1.0
                float32s(args.routing_weights)[first + index] = (
                    weights[chosen[index]] / total * scale
                )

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
    """Build the kernel that sorts all choices by expert, with a counting sort."""

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(DispatchArguments, arguments)
        total = row_count(args.rowset) * args.per_row
        choices = int32s(args.choices)
        cursors = int64s(scratch)
        for expert in range(args.experts):
            cursors[expert] = 0
        for index in range(total):
            cursors[choices[index]] += 1
        first = 0
        group = 0
        for expert in range(args.experts):
            end = first + cursors[expert]
            group = append_groups(args.expert_rowset, group, first, end, expert)
            cursors[expert] = first
            first = end
        int64s(args.expert_rowset)[0] = total
        for index in range(total):
            place = cursors[choices[index]]
            cursors[choices[index]] = place + 1
            int64s(args.places)[index] = place
            int64s(args.source_rows)[place] = index // args.per_row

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
    routing_weights: int
    expert_outputs: int
    residual: int
    residual_stride: int
    output: int
    stride: int


def combine(variant: Variant) -> Kernel:
    """Build the kernel that adds a row's experts, in the order of the router's ranking."""
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(CombineArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            base = args.residual + row * args.residual_stride
            output = args.output + row * args.stride
            for index in range(row * args.per_row, (row + 1) * args.per_row):
                source = args.expert_outputs + int64s(args.places)[index] * args.stride
                add_scaled(
                    tag, base, source, float32s(args.routing_weights)[index], output, args.stride
                )
                base = output

    return kernel
