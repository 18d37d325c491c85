"""How weights lie in memory for the matmul.

A matrix is cut into panels of `Isa.panel_width` output columns. A panel is a run of blocks,
each covering 32 inputs, and every field of a block holds one entry for each column. So lanes
are outputs, and nothing is ever summed across lanes.

    float block     32-bit words: one float32, or two 16-bit weights
    integer block   scales, words of low nibbles (or whole bytes), words of high bits
    K-quants        a header of float16 factors before every eight blocks, whose scales are bytes
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from backends.cpu.kernels.dot import takes_signed_bytes
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I8, I16, I32, Value, vector

BLOCK = 32


@dataclass(frozen=True)
class WeightFormat:
    name: str
    bits: int
    zero_point: int = 0
    scales_per_block: int = 1
    blocks_per_header: int = 1
    has_minimum: bool = False
    activation_bits: int = 32

    @property
    def is_integer(self) -> bool:
        return self.bits <= 8

    @property
    def header_bytes(self) -> int:
        """For one column, as are the other byte counts."""
        return 0 if self.blocks_per_header == 1 else 2 + 2 * self.has_minimum

    @property
    def scale_bytes(self) -> int:
        return 2 if self.is_integer else 0

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes + self.bits * BLOCK // 8

    @property
    def span_bytes(self) -> int:
        """A header with its blocks."""
        return self.header_bytes + self.blocks_per_header * self.block_bytes

    def widened(self, activation_bits: int) -> WeightFormat:
        """The same weights, met by activations of at least this many bits."""
        return replace(self, activation_bits=max(self.activation_bits, activation_bits))

    def column_bytes(self, blocks: int) -> int:
        return blocks // self.blocks_per_header * self.span_bytes

    def stored_zero_point(self, isa: Isa) -> int:
        return 0 if self.bits == 8 and takes_signed_bytes(isa) else self.zero_point

    def tile_rows(self, isa: Isa) -> int:
        return {8: isa.byte_rows, 16: isa.short_rows, 32: isa.float_rows}[self.activation_bits]


FORMATS = {
    each.name: each
    for each in (
        WeightFormat("F32", 32),
        WeightFormat("F16", 16),
        WeightFormat("BF16", 16),
        # Rounding its activations to 8 bits would lose as much again as the format does.
        WeightFormat("Q8_0", 8, zero_point=128, activation_bits=16),
        WeightFormat("Q5_0", 5, zero_point=16, activation_bits=8),
        WeightFormat("Q4_0", 4, zero_point=8, activation_bits=8),
        WeightFormat("Q4_K", 4, blocks_per_header=8, has_minimum=True, activation_bits=8),
        WeightFormat("Q5_K", 5, blocks_per_header=8, has_minimum=True, activation_bits=8),
        WeightFormat(
            "Q6_K", 6, zero_point=32, scales_per_block=2, blocks_per_header=8, activation_bits=8
        ),
    )
}


class BlockReader:
    """Emits loads of one block for `lanes` columns, starting at `column` of the panel."""

    def __init__(
        self, layout: WeightFormat, header: Value, block: Value, column: Value | int, lanes: int
    ) -> None:
        self._layout, self._header, self._block = layout, header, block
        self._column, self._lanes = column, lanes
        self._width = block.e.isa.panel_width

    def _field(self, base: Value, offset: int, entry_bytes: int) -> Value:
        return base + offset * self._width + self._column * entry_bytes

    def _word(self, index: int) -> Value:
        field = self._field(self._block, self._layout.scale_bytes + 4 * index, 4)
        return field.load(I32, self._lanes)

    def _shorts(self, index: int) -> Value:
        """A word in 16-bit lanes, so that LLVM can merge our shifts with the dot product's."""
        return self._word(index).view(vector(I16, 2 * self._lanes))

    def floats(self, index: int) -> Value:
        """The weights of input `index`."""
        if self._layout.name == "F32":
            return self._word(index).convert("bitcast", F32)
        if self._layout.name == "F16":
            return self._field(self._block, 2 * index, 2).load_halves(self._lanes)
        pair = self._word(index // 2)
        return (pair & -0x10000 if index % 2 else pair << 16).convert("bitcast", F32)

    def quad(self, index: int) -> Value:
        """The weights of inputs `4 * index` and the next three, one in each byte."""
        bits = self._layout.bits
        if bits == 8:
            return self._shorts(index)
        low = (self._shorts(index // 2) >> (4 * (index % 2))) & 0x0F0F
        if bits == 4:
            return low
        if bits == 5:
            return low | ((self._shorts(4) << (4 - index)) & 0x1010)
        return low | ((self._shorts(4 + index // 4) << (4 - 2 * (index % 4))) & 0x3030)

    def scale(self, index: int) -> Value:
        if not self._layout.header_bytes:
            return self._field(self._block, 0, 2).load_halves(self._lanes)
        return self._scaled_byte(index, header_offset=0)

    def minimum(self) -> Value:
        return self._scaled_byte(1, header_offset=2)

    def _scaled_byte(self, index: int, header_offset: int) -> Value:
        byte = self._field(self._block, index, 1).load(I8, self._lanes)
        factor = self._field(self._header, header_offset, 2).load_halves(self._lanes)
        return byte.convert("sext", I32).convert("sitofp", F32) * factor
