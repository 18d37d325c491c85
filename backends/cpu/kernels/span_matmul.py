"""The matmul of 8-bit activations, which takes its inputs a span of 256 at a time.

Rows that fit one tile read the panel as it is packed. For more, each span is unpacked into scratch
memory, where it stays in the first-level cache while every tile passes over it. The sums wait in
scratch memory too, so each is one chain over the spans.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.activation_spans import outlier_count, span_bytes
from backends.cpu.kernels.formats import SPAN_BLOCKS
from backends.cpu.kernels.jit import Kernel, Variant, inlined_helper, microkernel
from backends.cpu.kernels.matmul import PREFETCH_DISTANCE, MatmulArguments, Unit, unit_at
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rowset import GROUP_ROWS, even_tile_rows, group_count, is_one_tile
from backends.cpu.kernels.span_tile import SpanTile
from backends.cpu.kernels.vector import CACHE_LINE, F32, Emitter, Int, Pointer, Variable
from backends.cpu.kernels.weight_spans import PackedSpan, UnpackedSpan, unpacked_bytes
from scheduler.arithmetic import ceil_div

# Up to this many rows only wait for memory. They gain from fetching weights just ahead, into the
# first-level cache. So their outliers, which read anywhere in a span, must come after its blocks.
_STREAMING_ROWS = 2
# With more rows, weights are fetched into the second-level cache, this far past the next span.
_FAR_DISTANCE = 4096


def scratch_bytes(variant: Variant) -> int:
    return unpacked_bytes(variant.isa) + GROUP_ROWS * 4 * variant.isa.panel_width


def _columns(e: Emitter) -> range:
    return range(0, e.isa.panel_width, e.isa.lanes)


def _stored_span_bytes(variant: Variant) -> int:
    return variant.layout.column_bytes(SPAN_BLOCKS) * variant.isa.panel_width


class _Prefetcher:
    """Prefetches a span's worth of weights in step with the work, so that memory never idles."""

    def __init__(self, variant: Variant, span: Pointer, *, is_near: bool) -> None:
        size = _stored_span_bytes(variant)
        self._is_near = is_near
        self._next = Variable(span + (PREFETCH_DISTANCE if is_near else size + _FAR_DISTANCE))
        # An outlier takes about half as long as a block, and finishing as long as one.
        lines = ceil_div(size, CACHE_LINE)
        outliers = outlier_count(variant.layout)
        self.block_lines = lines // (SPAN_BLOCKS + outliers // 2 + 1)
        rest = lines - SPAN_BLOCKS * self.block_lines
        self.outlier_lines = rest // (outliers + 2)
        self.last_lines = rest - outliers * self.outlier_lines

    def fetch(self, lines: int) -> None:
        start = self._next.get()
        for line in range(lines):
            start.e.prefetch(start + line * CACHE_LINE, near=self._is_near)
        self._next.set(start + lines * CACHE_LINE)


@microkernel
def add_packed_span(
    e: Emitter,
    variant: Variant,
    rows: Int,
    span: Pointer,
    activations: Pointer,
    blocks: Int,
    start: Pointer,
    start_stride: Int,
    sums: Pointer,
) -> None:
    """Add one tile's products with a packed span to `start`, and store them in `sums`."""
    layout = variant.layout
    columns = [PackedSpan(layout, span, column) for column in _columns(e)]

    def add_outliers(tile: SpanTile, prefetcher: _Prefetcher) -> None:
        with e.loop(0, outlier_count(layout)) as number:
            prefetcher.fetch(prefetcher.outlier_lines)
            tile.add_outlier(number)
        tile.end_outliers()

    for count in e.cases(rows, max(layout.tile_limits(e.isa))):
        is_streaming = count <= _STREAMING_ROWS
        prefetcher = _Prefetcher(variant, span, is_near=is_streaming)
        tile = SpanTile(layout, columns, activations, count)
        if not is_streaming:
            add_outliers(tile, prefetcher)
        with e.loop(0, blocks) as block:
            prefetcher.fetch(prefetcher.block_lines)
            tile.add_block(block)
        if is_streaming:
            add_outliers(tile, prefetcher)
        prefetcher.fetch(prefetcher.last_lines)
        tile.finish(start, start_stride, sums)


@microkernel
def unpack_span(e: Emitter, variant: Variant, span: Pointer, blocks: Int, target: Pointer) -> None:
    layout = variant.layout
    copies = [
        (PackedSpan(layout, span, column), UnpackedSpan(layout, target, column))
        for column in _columns(e)
    ]
    with e.loop(0, blocks) as block:
        for packed, unpacked in copies:
            unpacked.write_block(block, packed)
    if layout.has_integer_scales:
        for packed, unpacked in copies:
            unpacked.write_header(packed)


@microkernel
def add_unpacked_span(
    e: Emitter,
    variant: Variant,
    rows: Int,
    span: Pointer,
    activations: Pointer,
    blocks: Int,
    start: Pointer,
    start_stride: Int,
    sums: Pointer,
    next_activations: Pointer,
    next_weights: Pointer,
    fetched_bytes: Int,
) -> None:
    """Add one tile's products with an unpacked span to `start`, and store them in `sums`.

    Each block prefetches `fetched_bytes` of the next weights, so that memory never idles.
    """
    layout = variant.layout
    columns = [UnpackedSpan(layout, span, column) for column in _columns(e)]
    for count in e.cases(rows, layout.tile_rows(e.isa)):
        block_share = ceil_div(count * span_bytes(layout), SPAN_BLOCKS)
        tile = SpanTile(layout, columns, activations, count)
        with e.loop(0, outlier_count(layout)) as number:
            tile.add_outlier(number)
        tile.end_outliers()
        with e.loop(0, blocks) as block:
            with e.loop(0, fetched_bytes, CACHE_LINE) as line:
                e.prefetch(next_weights + block * fetched_bytes + line, near=False)
            for offset in range(0, block_share, CACHE_LINE):
                e.prefetch(next_activations + block * block_share + offset)
            tile.add_block(block)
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
    activation_span: int
    row_of_sums: int


@inlined_helper
def _sum_one_tile(tag: str, sizes: _Sizes, unit: Unit, blocks: int, sums: int) -> None:
    for span in range((blocks + SPAN_BLOCKS - 1) // SPAN_BLOCKS):
        add_packed_span(
            tag,
            unit.rows,
            unit.weights + span * sizes.stored_span,
            unit.activations + span * unit.rows * sizes.activation_span,
            min(SPAN_BLOCKS, blocks - span * SPAN_BLOCKS),
            sums if span else unit.bias,
            sizes.row_of_sums if span else 0,
            sums,
        )


@inlined_helper
def _sum_tiles(tag: str, sizes: _Sizes, unit: Unit, blocks: int, sums: int, unpacked: int) -> None:
    spans = (blocks + SPAN_BLOCKS - 1) // SPAN_BLOCKS
    tile_rows = even_tile_rows(unit.rows, sizes.tile_limits)
    fetched_per_row = sizes.stored_span // SPAN_BLOCKS // unit.rows + 1
    for span in range(spans):
        weights = unit.weights + span * sizes.stored_span
        count = min(SPAN_BLOCKS, blocks - span * SPAN_BLOCKS)
        ahead = weights + sizes.stored_span + _FAR_DISTANCE
        unpack_span(tag, weights, count, unpacked)
        for row in range(0, unit.rows, tile_rows):
            height = min(tile_rows, unit.rows - row)
            tile_sums = sums + row * sizes.row_of_sums
            inputs = row * spans + span * height
            if row + height < unit.rows:
                following = inputs + height * spans
            else:
                following = (span + 1) % spans * tile_rows
            add_unpacked_span(
                tag,
                height,
                unpacked,
                unit.activations + inputs * sizes.activation_span,
                count,
                tile_sums if span else unit.bias,
                sizes.row_of_sums if span else 0,
                tile_sums,
                unit.activations + following * sizes.activation_span,
                ahead + row * SPAN_BLOCKS * fetched_per_row,
                height * fetched_per_row,
            )


def span_matmul(variant: Variant) -> Kernel:
    """Build the kernel whose unit of work is one group of rows by one panel."""
    tag = str(variant)
    width = variant.isa.panel_width
    sums_at = unpacked_bytes(variant.isa)
    sizes = _Sizes(
        tile_limits=variant.layout.tile_limits(variant.isa),
        stored_span=_stored_span_bytes(variant),
        activation_span=span_bytes(variant.layout),
        row_of_sums=4 * width,
    )

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(MatmulArguments, arguments)
        sums = scratch + sums_at
        start, stop = share(group_count(args.rowset) * args.panels, task, tasks)
        for number in range(start, stop):
            unit = unit_at(args, number, width)
            if is_one_tile(unit.rows, sizes.tile_limits):
                _sum_one_tile(tag, sizes, unit, args.blocks, sums)
            else:
                _sum_tiles(tag, sizes, unit, args.blocks, sums, scratch)
            write_sums(
                tag, unit.rows, sums, unit.output, args.stride, unit.residual, args.residual_stride
            )

    return kernel
