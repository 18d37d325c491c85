"""output = bias + activations @ weights + residual. Each output is one chain over the inputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from backends.cpu.kernels.activation_blocks import ActivationBlock, activation_bytes
from backends.cpu.kernels.dot import ByteDots, ShortDots
from backends.cpu.kernels.formats import BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rowset import even_tile_rows, group_at, group_count
from backends.cpu.kernels.vector import CACHE_LINE, F32, I32, Emitter, Int, Pointer, Value, Variable

PREFETCH_DISTANCE = 2048
FLOAT_UNROLL = 4


class _Tile:
    """The accumulators of `rows` rows by one panel, and the code that feeds them."""

    def __init__(self, e: Emitter, layout: WeightFormat, rows: int, bias: Pointer) -> None:
        self.e, self.layout, self.rows = e, layout, rows
        self.lanes = e.isa.lanes
        self.columns = range(0, e.isa.panel_width, self.lanes)
        # A block's unpacked weights, in which each row looks up those of its outlier.
        self.quads = e.stack(BLOCK * e.isa.panel_width)
        self.sums = [
            [Variable((bias + 4 * column).load(F32, self.lanes)) for column in self.columns]
            for _ in range(rows)
        ]

    def _readers(self, header: Pointer, block: Pointer) -> list[BlockReader]:
        return [BlockReader(self.layout, header, block, at, self.lanes) for at in self.columns]

    def add_floats(self, weights: Pointer, activations: Pointer) -> None:
        readers = self._readers(weights, weights)
        for index in range(FLOAT_UNROLL):
            columns = [reader.floats(index) for reader in readers]
            for row, sums in enumerate(self.sums):
                value = (activations + 4 * (row * BLOCK + index)).load(F32).splat(self.lanes)
                for total, column in zip(sums, columns, strict=True):
                    total.add_product(column, value)

    def add_integers(self, header: Pointer, block: Pointer, activations: Pointer) -> None:
        layout, readers = self.layout, self._readers(header, block)
        size = activation_bytes(layout)
        rows = [ActivationBlock(layout, activations + row * size) for row in range(self.rows)]
        for part in range(layout.scales_per_block):
            dots = self._dots(readers, rows, part)
            scales = [reader.scale(part) for reader in readers]
            for row, row_dots, sums in zip(rows, dots, self.sums, strict=True):
                terms = self._terms(row, part, row_dots)
                for term, scale, total in zip(terms, scales, sums, strict=True):
                    total.add_product(term, scale)
        if layout.has_minimum:
            minimums = [reader.minimum() for reader in readers]
            for row, sums in zip(rows, self.sums, strict=True):
                for minimum, total in zip(minimums, sums, strict=True):
                    total.add_product(minimum, row.offset(0))

    def _dots(
        self, readers: list[BlockReader], rows: list[ActivationBlock], part: int
    ) -> list[list[Value]]:
        quads, words = BLOCK // 4 // self.layout.scales_per_block, self.layout.activation_bits // 8
        dots = [self._start_dots(row, part) for row in rows]
        for quad in range(part * quads, (part + 1) * quads):
            stored = [reader.quad(quad) for reader in readers]
            if words == 1:
                for column, weights in zip(self.columns, stored, strict=True):
                    (self.quads + 4 * (quad * self.e.isa.panel_width + column)).store(weights)
            for word in range(words):
                columns = [dots[0].operand(weights, word) for weights in stored]
                for row, row_dots in zip(rows, dots, strict=True):
                    row_dots.add(columns, row.word(quad * words + word).splat(self.lanes), word)
        return [row_dots.totals() for row_dots in dots]

    def _start_dots(self, row: ActivationBlock, part: int) -> ByteDots | ShortDots:
        layout, zero = self.layout, self.e.constant(I32, 0)
        if layout.activation_bits == 8:
            return ByteDots([zero.splat(self.lanes)] * len(self.columns), layout.bits)
        start = zero if layout.has_minimum else row.integer_offset(part)
        return ShortDots([start.splat(self.lanes)] * len(self.columns))

    def _terms(self, row: ActivationBlock, part: int, dots: list[Value]) -> list[Value]:
        """The row's products with each column, before the weights' scale."""
        scale, floats = row.scale(), [dot.convert("sitofp", F32) for dot in dots]
        if self.layout.activation_bits == 16:
            return [dot * scale for dot in floats]
        factor, at, mask = row.outlier(part)
        offset = 0.0 if self.layout.has_minimum else row.offset(part)
        words = [(self.quads + at + 4 * column).load(I32, self.lanes) for column in self.columns]
        outliers = [(word & mask).convert("sitofp", F32).fma(factor, offset) for word in words]
        return [dot.fma(scale, outlier) for dot, outlier in zip(floats, outliers, strict=True)]

    def write(self, output: Pointer, stride: Int, residual: Pointer, residual_stride: Int) -> None:
        for row, sums in enumerate(self.sums):
            for column, total in zip(self.columns, sums, strict=True):
                addend = (residual + residual_stride * row + 4 * column).load(F32, self.lanes)
                (output + stride * row + 4 * column).store(total.get() + addend)


@contextmanager
def _prefetching_loop(
    e: Emitter, count: Value | int, step_bytes: int, ahead: Variable, line_step: Int
) -> Iterator[Value]:
    with e.loop(0, count) as index:
        for _ in range(-(-step_bytes // CACHE_LINE)):
            e.prefetch(ahead.get())
            ahead.set(ahead.get() + line_step)
        yield index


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
    layout, width = variant.layout, e.isa.panel_width
    block_bytes, per_span = layout.block_bytes * width, layout.blocks_per_header
    for count in e.cases(rows, layout.tile_rows(e.isa)):
        tile, ahead = _Tile(e, layout, count, bias), Variable(prefetch_from)
        input_bytes = count * activation_bytes(layout)
        with e.loop(0, blocks / per_span) as span:
            header = weights + span * (layout.span_bytes * width)
            inputs = activations + span * (per_span * input_bytes)
            if layout.is_integer:
                for _ in range(0, layout.header_bytes * width, CACHE_LINE):
                    e.prefetch(ahead.get())
                    ahead.set(ahead.get() + line_step)
                with _prefetching_loop(e, per_span, block_bytes, ahead, line_step) as index:
                    block = header + layout.header_bytes * width + index * block_bytes
                    tile.add_integers(header, block, inputs + index * input_bytes)
            else:
                parts = BLOCK // FLOAT_UNROLL
                with _prefetching_loop(e, parts, block_bytes // parts, ahead, line_step) as index:
                    part = header + index * (block_bytes // parts)
                    tile.add_floats(part, inputs + index * (4 * FLOAT_UNROLL))
        tile.write(output, stride, residual, residual_stride)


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


def matmul(variant: Variant) -> Kernel:
    tag, most_rows = str(variant), variant.layout.tile_rows(variant.isa)
    block_bytes, column_bytes = activation_bytes(variant.layout), 4 * variant.isa.panel_width

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(MatmulArguments, arguments)
        start, stop = share(group_count(a.rowset) * a.panels, task, tasks)
        for unit in range(start, stop):
            first, end, matrix = group_at(a.rowset, unit // a.panels)
            panel = unit % a.panels
            weights = a.weights + (matrix * a.panels + panel) * a.panel_bytes
            column = panel * column_bytes
            tile_rows = even_tile_rows(end - first, most_rows)
            tiles = (end - first + tile_rows - 1) // tile_rows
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
                    a.bias + column,
                    a.output + row * a.stride + column,
                    a.stride,
                    a.residual + row * a.residual_stride + column,
                    a.residual_stride,
                    weights + ahead,
                    CACHE_LINE // tiles,
                )

    return kernel
