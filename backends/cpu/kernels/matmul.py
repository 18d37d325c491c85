"""output = bias + activations @ weights + residual. Each output is one chain over the inputs."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.activation_blocks import activation_bytes
from backends.cpu.kernels.jit import Kernel, Variant, inlined_helper, microkernel
from backends.cpu.kernels.many_tiles import least_rows, sizes_of, sum_panel, write_sums
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rowset import even_tile_rows, group_at, group_count, row_count
from backends.cpu.kernels.tile import Tile, add_panels
from backends.cpu.kernels.vector import CACHE_LINE, I64, Emitter, Int, Pointer, Variable

# How many bytes ahead weights are fetched, to hide the latency of memory.
PREFETCH_DISTANCE = 2048


@microkernel
def multiply_tile(
    e: Emitter,
    variant: Variant,
    rows: Int,
    weights: Pointer,
    activations: Pointer,
    blocks: Int,
    bias: Pointer,
    output: Pointer,
    stride: Int,
    residual: Pointer,
    residual_stride: Int,
    prefetch_from: Pointer,
    line_step: Int,
) -> None:
    """Multiply a few rows by one panel, and prefetch from an address that moves by `line_step`."""
    for count in e.cases(rows, max(variant.layout.tile_limits(e.isa))):
        tile = Tile(e, variant.layout, count, bias)
        add_panels([(tile, weights, Variable(prefetch_from))], activations, blocks, line_step)
        tile.write(output, stride, residual, residual_stride)


@microkernel
def multiply_row(
    e: Emitter,
    variant: Variant,
    weights: Pointer,
    weight_gap: Int,
    activations: Pointer,
    blocks: Int,
    bias: Pointer,
    output: Pointer,
    residual: Pointer,
    column_gap: Int,
) -> None:
    """Multiply one row by two panels that lie far apart: a core reads two streams faster."""
    zero = e.constant(I64, 0)
    tiles = []
    for index in range(2):
        panel = weights + weight_gap * index
        tile = Tile(e, variant.layout, 1, bias + column_gap * index)
        tiles.append((tile, panel, Variable(panel + PREFETCH_DISTANCE // 2)))
    add_panels(tiles, activations, blocks, zero + CACHE_LINE)
    for index, (tile, _, _) in enumerate(tiles):
        tile.write(output + column_gap * index, zero, residual + column_gap * index, zero)


class MatmulArguments(NamedTuple):
    rowset: int
    weights: int
    panels: int
    panel_bytes: int
    blocks: int
    activations: int
    bias: int
    output: int
    stride: int
    residual: int
    residual_stride: int
    expert_panels: int = 0  # From one expert's matrix to the next; 0 if all rows share one.
    expert_bias_bytes: int = 0


@inlined_helper
def _multiply_one_row(
    tag: str, args: MatmulArguments, first_panel: int, pairs: int, column_bytes: int
) -> None:
    """Multiply a step's only row by `2 * pairs` panels."""
    _, _, matrix = group_at(args.rowset, 0)
    for panel in range(first_panel, first_panel + pairs):
        column = panel * column_bytes
        multiply_row(
            tag,
            args.weights + (matrix * args.expert_panels + panel) * args.panel_bytes,
            pairs * args.panel_bytes,
            args.activations,
            args.blocks,
            args.bias + matrix * args.expert_bias_bytes + column,
            args.output + column,
            args.residual + column,
            pairs * column_bytes,
        )


def matmul(variant: Variant) -> Kernel:
    """Build the kernel whose unit of work is one group of rows by one panel."""
    tag = str(variant)
    limits = variant.layout.tile_limits(variant.isa)
    block_bytes = activation_bytes(variant.layout)
    column_bytes = 4 * variant.isa.panel_width
    # Against wider activations, unpacking is too small a part of the work to be worth sharing.
    shares_unpacking = variant.layout.activation_bits == 8
    sizes = sizes_of(variant)
    many_rows = least_rows(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(MatmulArguments, arguments)
        start, stop = share(group_count(args.rowset) * args.panels, task, tasks)
        if row_count(args.rowset) == 1:
            pairs = (stop - start) // 2
            _multiply_one_row(tag, args, start, pairs, column_bytes)
            start += 2 * pairs
        for unit in range(start, stop):
            first, end, matrix = group_at(args.rowset, unit // args.panels)
            rows = end - first
            panel = unit % args.panels
            column = panel * column_bytes
            weights = args.weights + (matrix * args.expert_panels + panel) * args.panel_bytes
            bias = args.bias + matrix * args.expert_bias_bytes + column
            inputs = args.activations + first * args.blocks * block_bytes
            output = args.output + first * args.stride + column
            residual = args.residual + first * args.residual_stride + column
            if shares_unpacking and rows >= many_rows:
                sum_panel(tag, sizes, weights, inputs, rows, args.blocks, bias, scratch)
                write_sums(tag, rows, scratch, output, args.stride, residual, args.residual_stride)
                continue
            tile_rows = even_tile_rows(rows, limits)
            tiles = (rows + tile_rows - 1) // tile_rows
            for tile in range(tiles):
                row = tile * tile_rows
                ahead = PREFETCH_DISTANCE
                if tiles > 1:
                    # Each tile fetches a share of the next panel, so memory never idles.
                    ahead = args.panel_bytes * (tiles + tile) // tiles
                multiply_tile(
                    tag,
                    min(tile_rows, rows - row),
                    weights,
                    inputs + row * args.blocks * block_bytes,
                    args.blocks,
                    bias,
                    output + row * args.stride,
                    args.stride,
                    residual + row * args.residual_stride,
                    args.residual_stride,
                    weights + ahead,
                    CACHE_LINE // tiles,
                )

    return kernel
