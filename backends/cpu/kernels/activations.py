"""Lays rows out for the matmul, as floats or as int8 with a scale and centre for each 32 values.

The centre halves the rounding error of a block that has one outlier, as many do.
Rows form tiles; within a tile, all rows' first blocks come first, then their second blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.formats import BLOCK, CENTRE_AT, EXTRAS_AT, SCALE_AT, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import int64s, read, share
from backends.cpu.kernels.rowset import even_tile_rows, group_at, group_count, row_count
from backends.cpu.kernels.vector import F32, I8, I32, ROUNDER, Emitter, Int, Pointer, Value


def activation_kind(layout: WeightFormat, isa: Isa) -> tuple[object, ...]:
    """Formats of one kind can share packed activations."""
    zero_point = layout.stored_zero_point(isa)
    return layout.is_integer, zero_point, layout.scales_per_block, layout.has_minimum


def _nearest(value: Value) -> Value:
    return (value + ROUNDER) - ROUNDER


def _quantise(values: Value, target: Pointer, layout: WeightFormat) -> None:
    highest = values.largest().at_least(0.0)
    lowest = (values * -1.0).largest().at_least(0.0) * -1.0
    # Half a step is left over, so that the centre can move to a whole number of steps.
    step = ((highest - lowest) / 253.0).at_least(1e-30)
    # Then zero stays exact; else all the small values beside a huge one would err the same way.
    centre = _nearest((highest + lowest) * 0.5 / step) * step
    steps = ((values - centre) * (step.match(1.0) / step)).at_least(-127.0).at_most(127.0)
    integers = _nearest(steps).convert("fptosi", I32)
    (target + CENTRE_AT).store(centre)
    # Zero times NaN is NaN, so a broken row stays visibly broken.
    scale = step + (values * 0.0).total()
    target.store(integers.convert("trunc", I8))
    (target + SCALE_AT).store(scale)
    size = BLOCK // layout.scales_per_block
    sums = [integers.pick(range(start, start + size)).total() for start in range(0, BLOCK, size)]
    if layout.has_minimum:
        (target + EXTRAS_AT).store(sums[0].convert("sitofp", F32).fma(scale, centre * BLOCK) * -1.0)
    else:
        for index, total in enumerate(sums):
            correction = total * -layout.stored_zero_point(values.e.isa)
            (target + EXTRAS_AT + 4 * index).store(correction)


@microkernel
def pack_row(
    e: Emitter, variant: Variant, source: Pointer, target: Pointer, blocks: Int, stride: Int
) -> None:
    with e.loop(0, blocks) as block:
        values = (source + block * (4 * BLOCK)).load(F32, BLOCK)
        if variant.layout.is_integer:
            _quantise(values, target + block * stride, variant.layout)
        else:
            (target + block * stride).store(values)


class PackArguments(NamedTuple):
    rowset: int
    source: int
    source_stride: int
    source_rows: int  # For each row the source row to take, or 0 to take them in order.
    target: int
    blocks: int


def pack(variant: Variant) -> Kernel:
    tag, most_rows = str(variant), variant.layout.tile_rows(variant.isa)
    block_bytes = variant.layout.activation_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(PackArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for group in range(group_count(a.rowset)):
            first, end, _ = group_at(a.rowset, group)
            tile_rows = even_tile_rows(end - first, most_rows)
            for row in range(max(first, start), min(end, stop)):
                in_tile = (row - first) % tile_rows
                tile = row - in_tile
                target = a.target + (tile * a.blocks + in_tile) * block_bytes
                source = int64s(a.source_rows)[row] if a.source_rows else row
                stride = min(tile_rows, end - tile) * block_bytes
                pack_row(tag, a.source + source * a.source_stride, target, a.blocks, stride)

    return kernel
