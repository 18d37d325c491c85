"""Lays rows out for the matmul: as blocks of floats or of 16-bit integers, or as spans of bytes.

Rows form tiles; within a tile, all rows' first pieces come first, then their second pieces.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels import winograd
from backends.cpu.kernels.activation_blocks import ActivationBlock, block_bytes
from backends.cpu.kernels.activation_spans import ActivationSpan, span_bytes
from backends.cpu.kernels.formats import QUANT_BLOCK, SPAN_BLOCKS, WeightFormat
from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
from backends.cpu.kernels.memory import int64s, read, share
from backends.cpu.kernels.rowset import (
    even_tile_rows,
    group_at,
    group_of,
    is_one_tile,
    row_count,
    source_row,
)
from backends.cpu.kernels.vector import F32, I32, Emitter, Int, Pointer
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


@microkernel
def copy_row(
    e: Emitter, variant: Variant, packed: Pointer, target: Pointer, blocks: Int, stride: Int
) -> None:
    """Put a row whose pieces lie side by side into its tile."""
    piece_blocks, piece_bytes = _piece(variant.layout)
    with e.loop(0, (blocks + (piece_blocks - 1)) / piece_blocks) as piece:
        (target + piece * stride).store((packed + piece * piece_bytes).load(I32, piece_bytes // 4))


class PackArguments(NamedTuple):
    rowset: int
    source: int
    source_stride: int
    source_rows: int  # For each row the source row to take, or 0 to take them in order.
    target: int
    target_row_bytes: int
    blocks: int
    # Each head of a row has that many blocks, and is packed with the same head of the other rows.
    heads: int = 1
    head_bytes: int = 0
    # For dispatched rows: how many copies a source row has, and which row each of them is.
    copies: int = 1
    places: int = 0


@helper
def _place_in_tile(
    args: PackArguments, row: int, group: int, limits: tuple[int, int], piece_bytes: int
) -> tuple[int, int, bool]:
    """Return where a row's first piece goes, how far on the next, and whether its tile is alone."""
    first, end, _ = group_at(args.rowset, group)
    tile_rows = even_tile_rows(end - first, limits)
    in_tile = (row - first) % tile_rows
    tile = row - in_tile
    target = args.target + tile * args.target_row_bytes + in_tile * piece_bytes
    return target, min(tile_rows, end - tile) * piece_bytes, is_one_tile(end - first, limits)


def pack(variant: Variant) -> Kernel:
    tag = str(variant)
    limits = variant.layout.tile_limits(variant.isa)
    _, piece_bytes = _piece(variant.layout)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PackArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            group = group_of(args.rowset, row)
            target, stride, is_lone = _place_in_tile(args, row, group, limits, piece_bytes)
            source = args.source + source_row(args.source_rows, row) * args.source_stride
            for _ in range(args.heads):
                pack_row(tag, source, target, args.blocks, stride, is_lone)
                source += args.blocks * 4 * QUANT_BLOCK
                target += args.head_bytes

    return kernel


def pack_copies(variant: Variant) -> Kernel:
    """Build the kernel for dispatched rows, which rounds a row once for all of its experts."""
    tag = str(variant)
    limits = variant.layout.tile_limits(variant.isa)
    _, piece_bytes = _piece(variant.layout)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PackArguments, arguments)
        start, stop = share(row_count(args.rowset) // args.copies, task, tasks)
        for row in range(start, stop):
            source = args.source + row * args.source_stride
            was_lone = False
            for copy in range(args.copies):
                place = int64s(args.places)[row * args.copies + copy]
                group = group_of(args.rowset, place)
                target, stride, is_lone = _place_in_tile(args, place, group, limits, piece_bytes)
                # A lone tile reads another form.
                if copy == 0 or is_lone != was_lone:
                    pack_row(tag, source, scratch, args.blocks, piece_bytes, is_lone)
                was_lone = is_lone
                copy_row(tag, scratch, target, args.blocks, stride)

    return kernel
