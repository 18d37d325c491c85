"""Lays rows out for the matmul: as blocks of floats or of 16-bit integers, or as spans of bytes.

Rows form tiles; within a tile, all rows' first pieces come first, then their second pieces.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels import winograd
from backends.cpu.kernels.activation_blocks import ActivationBlock, block_bytes
from backends.cpu.kernels.activation_spans import ActivationSpan, span_bytes
from backends.cpu.kernels.formats import QUANT_BLOCK, SPAN_BLOCKS, WeightFormat
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rowset import (
    even_tile_rows,
    group_at,
    group_count,
    is_one_tile,
    row_count,
    source_row,
)
from backends.cpu.kernels.vector import F32, Emitter, Int, Pointer
from scheduler.arithmetic import ceil_div


def _piece(layout: WeightFormat) -> tuple[int, int]:
    """Return how many blocks of inputs are packed together, and their size then."""
    if layout.activation_bits == 8:
        return SPAN_BLOCKS, span_bytes(layout)
    return 1, block_bytes(layout)


def packed_row_bytes(layout: WeightFormat, blocks: int) -> int:
    piece_blocks, piece_bytes = _piece(layout)
    return ceil_div(blocks, piece_blocks) * piece_bytes


@microkernel
def pack_row(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    target: Pointer,
    blocks: Int,
    stride: Int,
    is_lone_tile: Int,
) -> None:
    layout = variant.layout
    piece_blocks, _ = _piece(layout)
    with e.loop(0, blocks, piece_blocks) as first:
        values = source + first * (4 * QUANT_BLOCK)
        packed = target + first / piece_blocks * stride
        if layout.activation_bits == 8:
            span = ActivationSpan(layout, packed)
            count = (blocks - first).at_most(SPAN_BLOCKS)
            span.write(values, count)
            if winograd.paired_quads(layout, e.isa):
                with e.when(is_lone_tile.compare("==", 0)):
                    span.bias(count)
        elif layout.is_integer:
            ActivationBlock(layout, packed).write(values)
        else:
            packed.store(values.load(F32, QUANT_BLOCK))


class PackArguments(NamedTuple):
    rowset: int
    source: int
    source_stride: int
    source_rows: int  # For each row the source row to take, or 0 to take them in order.
    target: int
    target_row_bytes: int
    blocks: int
    # Each head of a row has that many blocks, and is packed with the same head of the other rows.
    heads: int
    head_bytes: int


def pack(variant: Variant) -> Kernel:
    tag = str(variant)
    limits = variant.layout.tile_limits(variant.isa)
    _, piece_bytes = _piece(variant.layout)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PackArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for group in range(group_count(args.rowset)):
            first, end, _ = group_at(args.rowset, group)
            tile_rows = even_tile_rows(end - first, limits)
            is_lone = is_one_tile(end - first, limits)
            for row in range(max(first, start), min(end, stop)):
                in_tile = (row - first) % tile_rows
                tile = row - in_tile
                target = args.target + tile * args.target_row_bytes + in_tile * piece_bytes
                source = args.source + source_row(args.source_rows, row) * args.source_stride
                stride = min(tile_rows, end - tile) * piece_bytes
                for _ in range(args.heads):
                    pack_row(tag, source, target, args.blocks, stride, is_lone)
                    source += args.blocks * 4 * QUANT_BLOCK
                    target += args.head_bytes

    return kernel
