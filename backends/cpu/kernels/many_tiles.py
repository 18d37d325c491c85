"""Multiplies an integer panel by several tiles of rows, as a prompt has.

The panel is unpacked a chunk at a time into scratch memory, where it stays in the first-level cache
while every tile passes over it. The sums wait beside it, so each is still one chain.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.activation_blocks import activation_bytes
from backends.cpu.kernels.formats import BlockReader
from backends.cpu.kernels.jit import Variant, inlined_helper, microkernel
from backends.cpu.kernels.rowset import GROUP_ROWS, SMALL_STEP_ROWS, even_tile_rows
from backends.cpu.kernels.tile import Tile
from backends.cpu.kernels.unpacked import UnpackedBlock, has_singles, unpacked_bytes
from backends.cpu.kernels.vector import CACHE_LINE, F32, Emitter, Int, Pointer

# The smallest first-level caches have 32 KB, and the activations pass through them too.
_CHUNK_BYTES = 22 << 10
_CHUNK_BLOCKS = 9
_CHUNKS_AHEAD = 2


def least_rows(variant: Variant) -> int:
    """Return the fewest rows for which sharing the unpacking is faster than repeating it."""
    return 36 if has_singles(variant.layout) else SMALL_STEP_ROWS + 1


def scratch_bytes(variant: Variant) -> int:
    return _CHUNK_BYTES + GROUP_ROWS * 4 * variant.isa.panel_width


@microkernel
def unpack_chunk(
    e: Emitter, variant: Variant, panel: Pointer, first: Int, blocks: Int, unpacked: Pointer
) -> None:
    layout = variant.layout
    width = e.isa.panel_width
    with e.loop(0, blocks) as index:
        header, block = layout.block_at(panel, first + index)
        target = unpacked + index * unpacked_bytes(layout, e.isa)
        for column in range(0, width, e.isa.lanes):
            reader = BlockReader(layout, header, block, column, e.isa.lanes)
            UnpackedBlock(layout, target + 4 * column).write(reader)


@microkernel
def add_chunk(
    e: Emitter,
    variant: Variant,
    rows: Int,
    unpacked: Pointer,
    activations: Pointer,
    blocks: Int,
    start: Pointer,
    start_stride: Int,
    sums: Pointer,
    next_activations: Pointer,
    next_weights: Pointer,
    fetched_bytes: Int,
) -> None:
    """Add one tile's products with an unpacked chunk to `start`, and store them in `sums`.

    Each block prefetches `fetched_bytes` of the next weights, so that memory never idles.
    """
    layout = variant.layout
    for count in e.cases(rows, layout.tile_rows(e.isa)):
        tile = Tile(e, layout, count, start, start_stride)
        size = count * activation_bytes(layout)
        with e.loop(0, blocks) as index:
            with e.loop(0, fetched_bytes, CACHE_LINE) as line:
                e.prefetch(next_weights + index * fetched_bytes + line)
            for offset in range(0, size, CACHE_LINE):
                e.prefetch(next_activations + index * size + offset)
            tile.add_unpacked(
                unpacked + index * unpacked_bytes(layout, e.isa), activations + index * size
            )
        tile.keep(sums, 4 * e.isa.panel_width)


@microkernel
def write_sums(
    e: Emitter,
    variant: Variant,
    rows: Int,
    scratch: Pointer,
    output: Pointer,
    stride: Int,
    residual: Pointer,
    residual_stride: Int,
) -> None:
    """Add the residual to the sums that `sum_panel` has left, and write the output."""
    width = e.isa.panel_width
    with e.loop(0, rows) as row:
        totals = (scratch + _CHUNK_BYTES + row * (4 * width)).load(F32, width)
        (output + row * stride).store(totals + (residual + row * residual_stride).load(F32, width))


class Sizes(NamedTuple):
    """What `sum_panel` needs to know of a variant."""

    chunk_blocks: int
    tile_limits: tuple[int, int]
    stored_block_bytes: int
    activation_bytes: int
    row_bytes: int


def sizes_of(variant: Variant) -> Sizes:
    layout = variant.layout
    isa = variant.isa
    return Sizes(
        chunk_blocks=min(_CHUNK_BLOCKS, _CHUNK_BYTES // unpacked_bytes(layout, isa)),
        tile_limits=layout.tile_limits(isa),
        stored_block_bytes=layout.span_bytes * isa.panel_width // layout.blocks_per_header,
        activation_bytes=activation_bytes(layout),
        row_bytes=4 * isa.panel_width,
    )


@inlined_helper
def sum_panel(
    tag: str,
    sizes: Sizes,
    panel: int,
    activations: int,
    rows: int,
    blocks: int,
    bias: int,
    scratch: int,
) -> None:
    """Multiply a group of rows by a panel, and leave the sums in scratch memory."""
    tile_rows = even_tile_rows(rows, sizes.tile_limits)
    tiles = (rows + tile_rows - 1) // tile_rows
    fetched = (sizes.stored_block_bytes + tiles - 1) // tiles
    for first in range(0, blocks, sizes.chunk_blocks):
        count = min(sizes.chunk_blocks, blocks - first)
        unpack_chunk(tag, panel, first, count, scratch)
        ahead = panel + (first + _CHUNKS_AHEAD * sizes.chunk_blocks) * sizes.stored_block_bytes
        for tile in range(tiles):
            row = tile * tile_rows
            height = min(tile_rows, rows - row)
            sums = scratch + _CHUNK_BYTES + row * sizes.row_bytes
            inputs = row * blocks + first * height
            following = inputs + height * blocks
            if tile + 1 == tiles:
                following = (first + count) % blocks * tile_rows
            add_chunk(
                tag,
                height,
                scratch,
                activations + inputs * sizes.activation_bytes,
                count,
                sums if first else bias,
                sizes.row_bytes if first else 0,
                sums,
                activations + following * sizes.activation_bytes,
                ahead + tile * count * fetched,
                fetched,
            )
