"""The matmul's inner loops, which add a panel of weights times a few rows in registers."""

from __future__ import annotations

from backends.cpu.kernels.activation_blocks import ActivationBlock, activation_bytes
from backends.cpu.kernels.dot import ByteDots, ShortDots
from backends.cpu.kernels.formats import BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.vector import CACHE_LINE, F32, I32, Emitter, Int, Pointer, Value, Variable

FLOAT_UNROLL = 4


class Tile:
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
        for part in range(layout.scales_per_block if layout.has_minimum else 0):
            minimums = [reader.minimum(part) for reader in readers]
            for row, sums in zip(rows, self.sums, strict=True):
                for minimum, total in zip(minimums, sums, strict=True):
                    total.add_product(minimum, row.offset(part))

    def _dots(
        self, readers: list[BlockReader], rows: list[ActivationBlock], part: int
    ) -> list[list[Value]]:
        quads, words = BLOCK // 4 // self.layout.scales_per_block, self.layout.activation_bits // 8
        dots = [self._start_dots(row, part) for row in rows]
        for quad in range(part * quads, (part + 1) * quads):
            stored = [reader.quad(quad) for reader in readers]
            if words == 1:
                for column, weights in zip(self.columns, stored, strict=True):
                    at = self.quads + 4 * (quad * self.e.isa.panel_width + column)
                    at.store(self._for_outliers(weights))
            for word in range(words):
                columns = [dots[0].operand(weights, word) for weights in stored]
                for row, row_dots in zip(rows, dots, strict=True):
                    row_dots.add(columns, row.word(quad * words + word).splat(self.lanes), word)
        return [row_dots.totals() for row_dots in dots]

    def _for_outliers(self, weights: Value) -> Value:
        """Signed on every processor if they have 8 bits, so that the floats are the same."""
        offset = self.layout.value_bits == 8 and self.layout.stored_zero_point(self.e.isa)
        return weights ^ -0x7F80 if offset else weights

    def _start_dots(self, row: ActivationBlock, part: int) -> ByteDots | ShortDots:
        layout, zero = self.layout, self.e.constant(I32, 0)
        if layout.activation_bits == 8:
            has_offset = layout.value_bits == 8 and layout.stored_zero_point(self.e.isa)
            start = row.integer_offset(part) if has_offset else zero
            return ByteDots([start.splat(self.lanes)] * len(self.columns), layout.value_bits)
        start = zero if layout.has_minimum else row.integer_offset(part)
        return ShortDots([start.splat(self.lanes)] * len(self.columns))

    def _terms(self, row: ActivationBlock, part: int, dots: list[Value]) -> list[Value]:
        """The row's products with each column, before the weights' scale."""
        scale, floats = row.scale(), [dot.convert("sitofp", F32) for dot in dots]
        if self.layout.activation_bits == 16:
            return [dot * scale for dot in floats]
        factor, at, mask = row.outlier(part)
        words = [(self.quads + at + 4 * column).load(I32, self.lanes) for column in self.columns]
        if self.layout.value_bits == 8:
            tops = [(word << mask) & -(1 << 24) for word in words]
            outliers = [top.convert("sitofp", F32) * factor for top in tops]
        else:
            offset = 0.0 if self.layout.has_minimum else row.offset(part)
            outliers = [(word & mask).convert("sitofp", F32).fma(factor, offset) for word in words]
        return [dot.fma(scale, outlier) for dot, outlier in zip(floats, outliers, strict=True)]

    def write(self, output: Pointer, stride: Int, residual: Pointer, residual_stride: Int) -> None:
        for row, sums in enumerate(self.sums):
            for column, total in zip(self.columns, sums, strict=True):
                addend = (residual + residual_stride * row + 4 * column).load(F32, self.lanes)
                (output + stride * row + 4 * column).store(total.get() + addend)


def add_panels(
    tiles: list[tuple[Tile, Pointer, Variable]], activations: Pointer, blocks: Int, line_step: Int
) -> None:
    """Run over all inputs. Each tile comes with its panel, and the address to prefetch next."""
    first = tiles[0][0]
    e, layout, width = first.e, first.layout, first.e.isa.panel_width
    per_span, input_bytes = layout.blocks_per_header, first.rows * activation_bytes(layout)
    steps = per_span if layout.is_integer else BLOCK // FLOAT_UNROLL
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
                    tile.add_integers(header, block, inputs + index * input_bytes)
                else:
                    tile.add_floats(block, inputs + index * (4 * FLOAT_UNROLL))
