"""output = bias + activations @ weights + residual. Each output is one chain over the inputs.

This kernel takes activations in 16 bits or as floats. `span_matmul` takes those in 8 bits.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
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
    activation_row_bytes: int
    bias: int
    output: int
    stride: int
    residual: int
    residual_stride: int
    expert_panels: int = 0  # From one expert's matrix to the next; 0 if all rows share one.
    expert_bias_bytes: int = 0
    # If not 0, every so many panels are a head's, and the next head's activations lie this far on.
    head_panels: int = 0
    head_activation_bytes: int = 0


class Unit(NamedTuple):
    """One group of rows by one panel, and where each part of its product lies."""

    rows: int
    weights: int
    activations: int
    bias: int
    output: int
    residual: int


@helper
def unit_at(args: MatmulArguments, number: int, panel_width: int) -> Unit:
    group, panel = divmod(number, args.panels)
    first, end, matrix = group_at(args.rowset, group)
    column = 4 * panel * panel_width
    head = panel // args.head_panels if args.head_panels else 0
    activations = args.activations + head * args.head_activation_bytes
    return Unit(
        rows=end - first,
        weights=args.weights + (matrix * args.expert_panels + panel) * args.panel_bytes,
        activations=activations + first * args.activation_row_bytes,
        bias=args.bias + matrix * args.expert_bias_bytes + column,
        output=args.output + first * args.stride + column,
        residual=args.residual + first * args.residual_stride + column,
    )


def matmul(variant: Variant) -> Kernel:
    """Build the kernel whose unit of work is one group of rows by one panel."""
    tag = str(variant)
    limits = variant.layout.tile_limits(variant.isa)
    width = variant.isa.panel_width

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(MatmulArguments, arguments)
        start, stop = share(group_count(args.rowset) * args.panels, task, tasks)
        has_one_input = row_count(args.rowset) == 1 and not args.head_panels
        pairs = (stop - start) // 2 if has_one_input else 0
        for number in range(start, start + pairs):
            unit = unit_at(args, number, width)
            multiply_row(
                tag,
                unit.weights,
                pairs * args.panel_bytes,
                unit.activations,
                args.blocks,
                unit.bias,
                unit.output,
                unit.residual,
                pairs * 4 * width,
            )
        for number in range(start + 2 * pairs, stop):
            unit = unit_at(args, number, width)
            tile_rows = even_tile_rows(unit.rows, limits)
            tiles = (unit.rows + tile_rows - 1) // tile_rows
            for tile in range(tiles):
                row = tile * tile_rows
                ahead = PREFETCH_DISTANCE
                if tiles > 1:
                    # Each tile fetches a share of the next panel, so memory never idles.
                    ahead = args.panel_bytes * (tiles + tile) // tiles
                multiply_tile(
                    tag,
                    min(tile_rows, unit.rows - row),
                    unit.weights,
                    unit.activations + row * args.activation_row_bytes,
                    args.blocks,
                    unit.bias,
                    unit.output + row * args.stride,
                    args.stride,
                    unit.residual + row * args.residual_stride,
                    args.residual_stride,
                    unit.weights + ahead,
                    CACHE_LINE // tiles,
                )

    return kernel
