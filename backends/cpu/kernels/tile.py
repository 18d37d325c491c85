"""The matmul's inner loops, which add a panel of weights times a few rows in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from backends.cpu.kernels import pairs
from backends.cpu.kernels.activation_blocks import ActivationBlock, activation_bytes
from backends.cpu.kernels.dot import ByteDots, ShortDots
from backends.cpu.kernels.formats import QUANT_BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.unpacked import PackedBlock, UnpackedBlock
from backends.cpu.kernels.vector import CACHE_LINE, F32, I32, Emitter, Int, Pointer, Value, Variable

FLOAT_UNROLL = 4
Readers: TypeAlias = Sequence[PackedBlock | UnpackedBlock]


class Tile:
    """The accumulators of `rows` rows by one panel, and the code that feeds them."""

    def __init__(
        self, e: Emitter, layout: WeightFormat, rows: int, start: Pointer, stride: Int | int = 0
    ) -> None:
        self.e = e
        self.layout = layout
        self.rows = rows
        self.lanes = e.isa.lanes
        self.columns = range(0, e.isa.panel_width, self.lanes)
        self.sums = [
            [
                Variable((start + stride * row + 4 * column).load(F32, self.lanes))
                for column in self.columns
            ]
            for row in range(rows)
        ]

    def _readers(self, header: Pointer, block: Pointer) -> list[BlockReader]:
        return [
            BlockReader(self.layout, header, block, column, self.lanes) for column in self.columns
        ]

    def add_floats(self, weights: Pointer, activations: Pointer) -> None:
        """Add the products of `FLOAT_UNROLL` float inputs."""
        readers = self._readers(weights, weights)
        order = pairs.ORDER if self.layout.rounds_floats else (0, 1)
        for index in [first + in_pair for first in range(0, FLOAT_UNROLL, 2) for in_pair in order]:
            columns = [reader.floats(index) for reader in readers]
            for row, sums in enumerate(self.sums):
                value = (activations + 4 * (row * QUANT_BLOCK + index)).load(F32).splat(self.lanes)
                for total, column in zip(sums, columns, strict=True):
                    total.add_product(column, value)

    def add_pairs(self, weights: Pointer, activations: Pointer) -> None:
        """Add the products of `FLOAT_UNROLL` bfloat16 inputs, by the processor's instruction."""
        readers = self._readers(weights, weights)
        for index in range(FLOAT_UNROLL // 2):
            columns = [reader.word(index) for reader in readers]
            for row, sums in enumerate(self.sums):
                pair = (activations + 2 * row * QUANT_BLOCK + 4 * index).load(I32).splat(self.lanes)
                for total, column in zip(sums, columns, strict=True):
                    total.set(pairs.add_pair_products(total.get(), column, pair))

    def add_packed(self, header: Pointer, block: Pointer, activations: Pointer) -> None:
        """Add the products of one integer block, unpacking it on the way."""
        kept = self.e.stack(4 * self.layout.operands * self.e.isa.panel_width)
        readers = [PackedBlock(self.layout, header, block, column, kept) for column in self.columns]
        self._add_integers(readers, activations)

    def add_unpacked(self, block: Pointer, activations: Pointer) -> None:
        """Add the products of one integer block that is unpacked already."""
        readers = [UnpackedBlock(self.layout, block + 4 * column) for column in self.columns]
        self._add_integers(readers, activations)

    def _add_integers(self, readers: Readers, activations: Pointer) -> None:
        layout = self.layout
        size = activation_bytes(self.layout)
        rows = [ActivationBlock(layout, activations + row * size) for row in range(self.rows)]
        for part in range(layout.scales_per_block):
            dots = self._dots(readers, rows, part)
            scales = [reader.scale(part) for reader in readers]
            for row, row_dots, sums in zip(rows, dots, self.sums, strict=True):
                for reader, dot, scale, total in zip(readers, row_dots, scales, sums, strict=True):
                    total.add_product(self._term(reader, row, part, dot), scale)
        if not layout.has_minimum:
            return
        for part in range(layout.scales_per_block):
            minimums = [reader.minimum(part) for reader in readers]
            for row, sums in zip(rows, self.sums, strict=True):
                for minimum, total in zip(minimums, sums, strict=True):
                    total.add_product(minimum, row.offset(part))

    def _dots(self, readers: Readers, rows: list[ActivationBlock], part: int) -> list[list[Value]]:
        """Return the integer dot products of one part of a block, by row and vector of columns."""
        words = self.layout.operands // self.layout.scales_per_block
        dots = [self._start_dots(row, part) for row in rows]
        for word in range(part * words, (part + 1) * words):
            operands = [reader.operand(word) for reader in readers]
            for row, row_dots in zip(rows, dots, strict=True):
                row_dots.add(operands, row.word(word).splat(self.lanes), word % 2)
        return [row_dots.totals() for row_dots in dots]

    def _start_dots(self, row: ActivationBlock, part: int) -> ByteDots | ShortDots:
        layout = self.layout
        zero = self.e.constant(I32, 0)
        if layout.activation_bits == 8:
            has_offset = layout.value_bits == 8 and layout.stored_zero_point(self.e.isa)
            start = row.integer_offset(part) if has_offset else zero
            return ByteDots([start.splat(self.lanes)] * len(self.columns), layout.value_bits)
        start = zero if layout.has_minimum else row.integer_offset(part)
        return ShortDots([start.splat(self.lanes)] * len(self.columns))

    def _term(
        self, reader: PackedBlock | UnpackedBlock, row: ActivationBlock, part: int, dot: Value
    ) -> Value:
        """Return the row's product with each column, before the weights' scale."""
        layout = self.layout
        dot = dot.convert("sitofp", F32)
        if layout.activation_bits == 16:
            return dot * row.scale()
        weights = reader.outlier_weights(row, part)
        factor = row.outlier_factor(part)
        if layout.value_bits == 8:
            return dot.fma(row.scale(), weights * factor)
        offset = 0.0 if layout.has_minimum else row.offset(part)
        return dot.fma(row.scale(), weights.fma(factor, offset))

    def keep(self, sums: Pointer, stride: int) -> None:
        """Store the sums so far."""
        for row, totals in enumerate(self.sums):
            for column, total in zip(self.columns, totals, strict=True):
                (sums + stride * row + 4 * column).store(total.get())

    def write(self, output: Pointer, stride: Int, residual: Pointer, residual_stride: Int) -> None:
        """Store the finished sums plus the residual."""
        for row, sums in enumerate(self.sums):
            for column, total in zip(self.columns, sums, strict=True):
                addend = (residual + residual_stride * row + 4 * column).load(F32, self.lanes)
                (output + stride * row + 4 * column).store(total.get() + addend)


def add_panels(
    tiles: list[tuple[Tile, Pointer, Variable]], activations: Pointer, blocks: Int, line_step: Int
) -> None:
    """Loop over all inputs. Each tile comes with its panel, and the address to prefetch next."""
    first = tiles[0][0]
    e = first.e
    layout = first.layout
    width = first.e.isa.panel_width
    per_span = layout.blocks_per_header
    input_bytes = first.rows * activation_bytes(layout)
    steps = per_span if layout.is_integer else QUANT_BLOCK // FLOAT_UNROLL
    header_bytes = layout.header_bytes * width
    step_bytes = per_span * layout.block_bytes * width // steps

    def prefetch(ahead: Variable, size: int) -> None:
        for _ in range(0, size, CACHE_LINE):
            e.prefetch(ahead.get())
            ahead.set(ahead.get() + line_step)

    with e.loop(0, blocks / per_span) as span:
        inputs = activations + span * (per_span * input_bytes)
        for _, _, ahead in tiles:
            prefetch(ahead, header_bytes)
        with e.loop(0, steps) as index:
            for tile, weights, ahead in tiles:
                prefetch(ahead, step_bytes)
                header = weights + span * (layout.span_bytes * width)
                block = header + header_bytes + index * step_bytes
                if layout.is_integer:
                    tile.add_packed(header, block, inputs + index * input_bytes)
                elif layout.activation_bits == 16:
                    tile.add_pairs(block, inputs + index * (2 * FLOAT_UNROLL))
                else:
                    tile.add_floats(block, inputs + index * (4 * FLOAT_UNROLL))
