"""output = bias + activations @ weights + residual. Each output is one chain over the inputs."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.activation_blocks import activation_bytes
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.many_tiles import least_rows, sizes_of, sum_panel, write_sums
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rowset import even_tile_rows, group_at, group_count, row_count
from backends.cpu.kernels.tile import Tile, add_panels
from backends.cpu.kernels.vector import CACHE_LINE, I64, Emitter, Int, Pointer, Variable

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
    """One row by two panels that lie far apart: a core reads two streams faster than one."""
    zero, tiles = e.constant(I64, 0), []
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


def matmul(variant: Variant) -> Kernel:
    tag, limits = str(variant), variant.layout.tile_limits(variant.isa)
    block_bytes, column_bytes = activation_bytes(variant.layout), 4 * variant.isa.panel_width
    # Against wider activations, unpacking is too small a part of the work to be worth sharing.
    shares_unpacking = variant.layout.activation_bits == 8
    sizes, many_rows = sizes_of(variant), least_rows(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(MatmulArguments, arguments)
        start, stop = share(group_count(a.rowset) * a.panels, task, tasks)
        if row_count(a.rowset) == 1:
            pairs, matrix = (stop - start) // 2, group_at(a.rowset, 0)[2]
            for panel in range(start, start + pairs):
                column = panel * column_bytes
                multiply_row(
                    tag,
                    a.weights + (matrix * a.expert_panels + panel) * a.panel_bytes,
                    pairs * a.panel_bytes,
                    a.activations,
                    a.blocks,
                    a.bias + matrix * a.expert_bias_bytes + column,
                    a.output + column,
                    a.residual + column,
                    pairs * column_bytes,
                )
            start += 2 * pairs
        for unit in range(start, stop):
            first, end, matrix = group_at(a.rowset, unit // a.panels)
            panel = unit % a.panels
            weights = a.weights + (matrix * a.expert_panels + panel) * a.panel_bytes
            column = panel * column_bytes
            tile_rows = even_tile_rows(end - first, limits)
            tiles = (end - first + tile_rows - 1) // tile_rows
            bias = a.bias + matrix * a.expert_bias_bytes + column
            if shares_unpacking and end - first >= many_rows:
                inputs = a.activations + first * a.blocks * block_bytes
                sum_panel(tag, sizes, weights, inputs, end - first, a.blocks, bias, scratch)
                write_sums(
                    tag,
                    end - first,
                    scratch,
                    a.output + first * a.stride + column,
                    a.stride,
                    a.residual + first * a.residual_stride + column,
                    a.residual_stride,
                )
                continue
            for tile in range(tiles):
                row = first + tile * tile_rows
                # Several tiles each fetch a share of the next panel, so memory never idles.
                ahead = PREFETCH_DISTANCE if tiles == 1 else a.panel_bytes * (tiles + tile) // tiles
                multiply_tile(
                    tag,
                    min(tile_rows, end - row),
                    weights,
                    a.activations + row * a.blocks * block_bytes,
                    a.blocks,
                    bias,
                    a.output + row * a.stride + column,
                    a.stride,
                    a.residual + row * a.residual_stride + column,
                    a.residual_stride,
                    weights + ahead,
                    CACHE_LINE // tiles,
                )

    return kernel
