"""The matmul of 8-bit activations, which takes its inputs a span of 256 at a time.

A span of the panel is unpacked into scratch memory, where it stays in the first-level cache while
every tile of rows passes over it. The sums wait beside it, so each is one chain over the spans.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.activation_spans import span_bytes
from backends.cpu.kernels.formats import SPAN_BLOCKS, BlockReader
from backends.cpu.kernels.jit import Kernel, Variant, inlined_helper, microkernel
from backends.cpu.kernels.matmul import MatmulArguments, Unit, unit_at
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rowset import GROUP_ROWS, even_tile_rows, group_count
from backends.cpu.kernels.span_tile import SpanTile
from backends.cpu.kernels.unpacked import UnpackedSpan, unpacked_bytes
from backends.cpu.kernels.vector import CACHE_LINE, F32, Emitter, Int, Pointer
from scheduler.arithmetic import ceil_div

# How many spans ahead weights are fetched, to hide the latency of memory.
_SPANS_AHEAD = 2


def scratch_bytes(variant: Variant) -> int:
    sums_bytes = GROUP_ROWS * 4 * variant.isa.panel_width
    return unpacked_bytes(variant.layout, variant.isa) + sums_bytes


def _prefetch_share(start: Pointer, size: Int, block: Int) -> None:
    with start.e.loop(0, size, CACHE_LINE) as line:
        start.e.prefetch(start + block * size + line)


@microkernel
def unpack_span(
    e: Emitter,
    variant: Variant,
    span: Pointer,
    blocks: Int,
    unpacked: Pointer,
    next_weights: Pointer,
    fetched_bytes: Int,
) -> None:
    """Unpack a span of a panel. Each block prefetches `fetched_bytes` of the next weights."""
    layout = variant.layout
    lanes = e.isa.lanes
    columns = range(0, e.isa.panel_width, lanes)
    with e.loop(0, blocks) as index:
        _prefetch_share(next_weights, fetched_bytes, index)
        for column in columns:
            reader = BlockReader(layout, *layout.block_at(span, index), column, lanes)
            UnpackedSpan(layout, unpacked + 4 * column).write_block(index, reader)
    if layout.has_integer_scales:
        places = [layout.block_at(span, blocks.match(index)) for index in range(SPAN_BLOCKS)]
        for column in columns:
            readers = [BlockReader(layout, *place, column, lanes) for place in places]
            UnpackedSpan(layout, unpacked + 4 * column).write_header(readers)


@microkernel
def add_span(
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
    """Add one tile's products with an unpacked span to `start`, and store them in `sums`."""
    layout = variant.layout
    for count in e.cases(rows, max(layout.tile_limits(e.isa))):
        activations_share = ceil_div(count * span_bytes(layout), SPAN_BLOCKS)

        def prefetch(block: Int, size: int = activations_share) -> None:
            _prefetch_share(next_weights, fetched_bytes, block)
            for line in range(0, size, CACHE_LINE):
                e.prefetch(next_activations + block * size + line)

        tile = SpanTile(layout, count, unpacked, activations)
        tile.add_outliers()
        tile.add_groups(blocks, prefetch)
        tile.finish(start, start_stride, sums)


@microkernel
def write_sums(
    e: Emitter,
    variant: Variant,
    rows: Int,
    sums: Pointer,
    output: Pointer,
    stride: Int,
    residual: Pointer,
    residual_stride: Int,
) -> None:
    """Add the residual to the finished sums, and write the output."""
    width = e.isa.panel_width
    with e.loop(0, rows) as row:
        totals = (sums + row * (4 * width)).load(F32, width)
        (output + row * stride).store(totals + (residual + row * residual_stride).load(F32, width))


class _Sizes(NamedTuple):
    tile_limits: tuple[int, int]
    stored_span: int
    unpacked_span: int
    activation_span: int
    row_of_sums: int


@inlined_helper
def _sum_panel(tag: str, sizes: _Sizes, unit: Unit, blocks: int, scratch: int) -> None:
    """Multiply a group of rows by a panel, and leave the sums in scratch memory."""
    spans = (blocks + SPAN_BLOCKS - 1) // SPAN_BLOCKS
    tile_rows = even_tile_rows(unit.rows, sizes.tile_limits)
    # All work prefetches its share of the weights, so that memory never idles. Unpacking takes
    # about as long as one row does.
    fetched_per_row = sizes.stored_span // SPAN_BLOCKS // (unit.rows + 1) + 1
    for span in range(spans):
        weights = unit.weights + span * sizes.stored_span
        count = min(SPAN_BLOCKS, blocks - span * SPAN_BLOCKS)
        ahead = weights + _SPANS_AHEAD * sizes.stored_span
        unpack_span(tag, weights, count, scratch, ahead, fetched_per_row)
        for row in range(0, unit.rows, tile_rows):
            height = min(tile_rows, unit.rows - row)
            sums = scratch + sizes.unpacked_span + row * sizes.row_of_sums
            inputs = row * spans + span * height
            if row + height < unit.rows:
                following = inputs + height * spans
            else:
                following = (span + 1) % spans * tile_rows
            add_span(
                tag,
                height,
                scratch,
                unit.activations + inputs * sizes.activation_span,
                count,
                sums if span else unit.bias,
                sizes.row_of_sums if span else 0,
                sums,
                unit.activations + following * sizes.activation_span,
                ahead + (row + 1) * SPAN_BLOCKS * fetched_per_row,
                height * fetched_per_row,
            )


def span_matmul(variant: Variant) -> Kernel:
    """Build the kernel whose unit of work is one group of rows by one panel."""
    tag = str(variant)
    layout = variant.layout
    width = variant.isa.panel_width
    sizes = _Sizes(
        tile_limits=layout.tile_limits(variant.isa),
        stored_span=layout.column_bytes(SPAN_BLOCKS) * width,
        unpacked_span=unpacked_bytes(layout, variant.isa),
        activation_span=span_bytes(layout),
        row_of_sums=4 * width,
    )

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(MatmulArguments, arguments)
        start, stop = share(group_count(args.rowset) * args.panels, task, tasks)
        for number in range(start, stop):
            unit = unit_at(args, number, width)
            _sum_panel(tag, sizes, unit, args.blocks, scratch)
            sums = scratch + sizes.unpacked_span
            write_sums(
                tag, unit.rows, sums, unit.output, args.stride, unit.residual, args.residual_stride
            )

    return kernel
