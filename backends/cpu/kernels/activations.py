"""Lays rows out for the matmul, as floats or as blocks of integers.

Rows form tiles; within a tile, all rows' first blocks come first, then their second blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.activation_blocks import ActivationBlock, activation_bytes
from backends.cpu.kernels.formats import QUANT_BLOCK
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.pairs import to_bfloat16
from backends.cpu.kernels.rowset import even_tile_rows, group_at, group_count, row_count, source_row
from backends.cpu.kernels.vector import F32, I16, Emitter, Int, Pointer


@microkernel
def pack_row(
    e: Emitter, variant: Variant, source: Pointer, target: Pointer, blocks: Int, stride: Int
) -> None:
    with e.loop(0, blocks) as block:
        values = source + block * (4 * QUANT_BLOCK)
        packed = target + block * stride
        if variant.layout.is_integer:
            ActivationBlock(variant.layout, packed).write(values)
        elif not variant.layout.rounds_floats:
            packed.store(values.load(F32, QUANT_BLOCK))
        elif variant.layout.activation_bits == 16:
            packed.store((to_bfloat16(values.load(F32, QUANT_BLOCK)) >> 16).convert("trunc", I16))
        else:
            packed.store(to_bfloat16(values.load(F32, QUANT_BLOCK)))


class PackArguments(NamedTuple):
    rowset: int
    source: int
    source_stride: int
    source_rows: int  # For each row the source row to take, or 0 to take them in order.
    target: int
    blocks: int


def pack(variant: Variant) -> Kernel:
    tag = str(variant)
    limits = variant.layout.tile_limits(variant.isa)
    block_bytes = activation_bytes(variant.layout)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PackArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for group in range(group_count(args.rowset)):
            first, end, _ = group_at(args.rowset, group)
            tile_rows = even_tile_rows(end - first, limits)
            for row in range(max(first, start), min(end, stop)):
                in_tile = (row - first) % tile_rows
                tile = row - in_tile
                target = args.target + (tile * args.blocks + in_tile) * block_bytes
                source = source_row(args.source_rows, row)
                stride = min(tile_rows, end - tile) * block_bytes
                pack_row(
                    tag, args.source + source * args.source_stride, target, args.blocks, stride
                )

    return kernel
