"""The ops that move a row's columns, or add up its parts."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from triton import next_power_of_2

from backends.cuda.kernels import rowwise
from backends.cuda.kernels.launch import launch
from backends.cuda.ops.launcher import Launcher, Rows
from backends.models import ops


def columns(launcher: Launcher, op: ops.Columns, source: Rows) -> Rows:
    return replace(source, values=source.spread().index_select(1, launcher.weights.orders[op]))


def concat(launcher: Launcher, op: ops.Concat, left: Rows, right: Rows) -> Rows:
    by_part = [torch.unflatten(rows.spread(), 1, (op.parts, -1)) for rows in (left, right)]
    return replace(left, values=torch.cat(by_part, 2).flatten(1))


def add_parts(launcher: Launcher, op: ops.AddParts, source: Rows) -> Rows:
    # One by one, since the order of torch's own sums depends on the number of rows.
    first, *others = source.spread().chunk(op.parts, 1)
    return replace(source, values=functools.reduce(torch.add, others, first.clone()))


def part_totals(launcher: Launcher, op: ops.PartTotals, source: Rows) -> Rows:
    rows = source.spread()
    size = op.source.width // op.parts
    output = launcher.new(op, rows)
    launch(rowwise.part_totals, len(rows), op.parts)(
        rows, output, stride=rows.stride(0), size=size, tile=next_power_of_2(size)
    )
    return replace(source, values=output)
