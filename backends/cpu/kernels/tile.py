"""The inner loops of the matmul of 16-bit or float activations: a few rows times a panel."""

from __future__ import annotations

from backends.cpu.kernels.activation_blocks import ActivationBlock, block_bytes
from backends.cpu.kernels.dot import PairDots, ShortDots
from backends.cpu.kernels.formats import QUANT_BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.vector import CACHE_LINE, F32, I32, Emitter, Int, Pointer, Value, Variable

FLOAT_UNROLL = 4


class Tile:
    """The accumulators of `rows` rows by one panel, and the code that feeds them."""

    def __init__(self, e: Emitter, layout: WeightFormat, rows: int, bias: Pointer) -> None:
        self.e = e
        self.layout = layout
        self.rows = rows
        self.lanes = e.isa.lanes
        self.columns = range(0, e.isa.panel_width, self.lanes)
        self.sums = [
            [Variable((bias + 4 * column).load(F32, self.lanes)) for column in self.columns]
            for _ in range(rows)
        ]

    def _readers(self, header: Pointer, block: Pointer) -> list[BlockReader]:
        return [
            BlockReader(self.layout, header, block, column, self.lanes) for column in self.columns
        ]

    def add_floats(self, weights: Pointer, activations: Pointer) -> None:
        """Add the products of `FLOAT_UNROLL` float inputs."""
        readers = self._readers(weights, weights)
        for index in range(FLOAT_UNROLL):
            columns = [reader.floats(index) for reader in readers]
            for row, sums in enumerate(self.sums):
                value = (activations + 4 * (row * QUANT_BLOCK + index)).load(F32).splat(self.lanes)
                for total, column in zip(sums, columns, strict=True):
                    total.add_product(column, value)

    def add_integers(self, header: Pointer, block: Pointer, activations: Pointer) -> None:
        """Add the products of one integer block, unpacking it on the way."""
        layout = self.layout
        readers = self._readers(header, block)
        size = block_bytes(layout)
        rows = [ActivationBlock(layout, activations + row * size) for row in range(self.rows)]
        for group in range(layout.scales_per_block):
            dots = self._dots(readers, rows, group)
            scales = [reader.scale(group) for reader in readers]
            for row, row_dots, sums in zip(rows, dots, self.sums, strict=True):
                for dot, scale, total in zip(row_dots, scales, sums, strict=True):
                    total.add_product(dot.convert("sitofp", F32) * row.scale(), scale)
        if not layout.has_minimum:
            return
        for group in range(layout.scales_per_block):
            minimums = [reader.minimum(group) for reader in readers]
            for row, sums in zip(rows, self.sums, strict=True):
                for minimum, total in zip(minimums, sums, strict=True):
                    total.add_product(minimum, row.minimum_factor(group))

    def _dots(
        self, readers: list[BlockReader], rows: list[ActivationBlock], group: int
    ) -> list[list[Value]]:
        """Return the integer dot products of one group, by row and vector of columns."""
        words = self.layout.group_values // 2
        dots = [self._start_dots(row, group) for row in rows]
        for word in range(group * words, (group + 1) * words):
            operands = [reader.operand(word) for reader in readers]
            for row, row_dots in zip(rows, dots, strict=True):
                row_dots.add(operands, row.word(word).splat(self.lanes), word % 2)
        return [row_dots.totals() for row_dots in dots]

    def _start_dots(self, row: ActivationBlock, group: int) -> PairDots | ShortDots:
        has_offset = self.layout.stored_zero_point(self.e.isa) != 0
        start = row.zero_point_offset(group) if has_offset else self.e.constant(I32, 0)
        starts = [start.splat(self.lanes)] * len(self.columns)
        return PairDots(starts) if self.layout.has_short_weights else ShortDots(starts)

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
    per_header = layout.blocks_per_header
    input_bytes = first.rows * block_bytes(layout)
    steps = per_header if layout.is_integer else QUANT_BLOCK // FLOAT_UNROLL
    header_bytes = layout.header_bytes * width
    step_bytes = per_header * layout.block_bytes * width // steps

    def prefetch(ahead: Variable, size: int) -> None:
        for _ in range(0, size, CACHE_LINE):
            e.prefetch(ahead.get())
            ahead.set(ahead.get() + line_step)

    with e.loop(0, blocks / per_header) as number:
        inputs = activations + number * (per_header * input_bytes)
        for _, _, ahead in tiles:
            prefetch(ahead, header_bytes)
        with e.loop(0, steps) as index:
            for tile, weights, ahead in tiles:
                prefetch(ahead, step_bytes)
                header = weights + number * (layout.header_and_blocks_bytes * width)
                block = header + header_bytes + index * step_bytes
                if layout.is_integer:
                    tile.add_integers(header, block, inputs + index * input_bytes)
                else:
                    tile.add_floats(block, inputs + index * (4 * FLOAT_UNROLL))
