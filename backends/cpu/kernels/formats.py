"""How weights lie in memory for the matmul.

A matrix is cut into panels of `Isa.panel_width` output columns. A panel is a run of blocks,
each covering 32 inputs, and every field of a block holds one entry for each column. So lanes
are outputs, and nothing is ever summed across lanes.

    float32         a word for each weight
    16-bit floats   an exponent, then words of two 16-bit integers
    quantised       scales, minimums, words of low bits (or whole bytes), words of high bits
    K-quants        a header of float16 factors before every eight blocks, whose scales are bytes
    grid formats    as K-quants, but the smallest have their scales in nibbles or in their signs
    8-bit floats    a float32 scale, then words of four codes in the order 0, 2, 1, 3
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from backends.cpu.kernels.dot import ShortDots, look_up, takes_signed_bytes
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I8, I16, I32, I64, Value, vector
from backends.weights.formats import KERNEL_FORMATS, StoredFormat

# The values that share a scale, in most weights and in 16-bit activations.
QUANT_BLOCK = 32
# A quad is four consecutive inputs, whose bytes fill one lane.
BLOCK_QUADS = QUANT_BLOCK // 4
# The blocks that share a scale in 8-bit activations, and a header in a K-quant.
SPAN_BLOCKS = 8
SPAN_VALUES = SPAN_BLOCKS * QUANT_BLOCK
# With a byte for each scale, these would take more than 1.5 times their stored size. IQ2_XXS has
# no room even for nibbles. But any eight of its weights have an even number of minus signs, so an
# odd number can stand for a bit of the scale: the first sign is then stored flipped.
_SCALE_PLACES: dict[str, Literal["nibbles", "signs"]] = {
    "IQ1_M": "nibbles",
    "IQ2_S": "nibbles",
    "IQ2_XS": "nibbles",
    "IQ2_XXS": "signs",
}
# The word of a block with three bits that has the signs, and each first sign of eight in it.
SIGNS_WORD = 2
_FIRST_SIGNS = 0x55


@dataclass(frozen=True)
class WeightFormat:
    """A stored format as the matmul lays it out, with the type of activations that it meets."""

    name: str
    bits: int
    zero_point: int = 0
    scales_per_block: int = 1
    blocks_per_header: int = 1
    has_minimum: bool = False
    activation_bits: int = 32
    # What each stored number stands for, where that is not the number less the zero point.
    table: tuple[int, ...] = ()
    # Whether a scale is one byte, an exponent of two.
    scales_are_powers: bool = False
    # Where integer scales lie. Any but bytes stand for `2 * stored + least_scale`.
    scale_place: Literal["bytes", "nibbles", "signs"] = "bytes"
    least_scale: int = 0
    # A constant factor on a header's scale.
    scale_unit: float = 1.0
    has_float_codes: bool = False

    @property
    def has_short_weights(self) -> bool:
        """Whether the dot product takes weights as 16-bit integers."""
        return self.bits == 16 or self.has_float_codes

    @property
    def value_bits(self) -> int:
        """The bits of a weight as the dot product takes it."""
        return (max(self.table) + self.zero_point).bit_length() if self.table else self.bits

    @property
    def factor_bytes(self) -> int:
        """The size of one scale or minimum in a block."""
        if self.has_float_codes:
            return 4
        return 1 if self.header_bytes or self.scales_are_powers else 2

    @property
    def factors_per_scale(self) -> int:
        """A scale comes alone, or with a minimum."""
        return 2 if self.has_minimum else 1

    @property
    def group_values(self) -> int:
        """The number of inputs that share a scale."""
        return QUANT_BLOCK // self.scales_per_block

    @property
    def groups_per_span(self) -> int:
        return SPAN_BLOCKS * self.scales_per_block

    @property
    def weight_range(self) -> tuple[int, int]:
        """The lowest and the highest integer that a code can stand for."""
        if self.table:
            return min(self.table), max(self.table)
        return -self.zero_point, 2**self.bits - 1 - self.zero_point

    @property
    def has_integer_scales(self) -> bool:
        """Whether scales and minimums are bytes, which a header's factors multiply."""
        return self.blocks_per_header > 1

    @property
    def has_narrow_dots(self) -> bool:
        """Whether 8-bit activations are rounded so that a group's dot product fits 16 bits."""
        # With seven bits, that would cost the activations up to two of theirs.
        return self.has_integer_scales and self.value_bits < 7

    @property
    def is_integer(self) -> bool:
        return self.bits <= 16

    @property
    def header_bytes(self) -> int:
        """The size of a header. Like the other sizes, it is for one column."""
        return 2 * self.factors_per_scale if self.has_integer_scales else 0

    @property
    def scale_bytes(self) -> int:
        if self.scale_place != "bytes":
            return self.scales_per_block // 2 if self.scale_place == "nibbles" else 0
        count = self.scales_per_block * self.factors_per_scale
        return count * self.factor_bytes if self.is_integer else 0

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes + self.bits * QUANT_BLOCK // 8

    @property
    def header_and_blocks_bytes(self) -> int:
        return self.header_bytes + self.blocks_per_header * self.block_bytes

    def widened(self, activation_bits: int) -> WeightFormat:
        """Return the same weights, met by activations of at least this many bits."""
        return replace(self, activation_bits=max(self.activation_bits, activation_bits))

    def column_bytes(self, blocks: int) -> int:
        return blocks // self.blocks_per_header * self.header_and_blocks_bytes

    def block_at(self, panel: Value, index: Value) -> tuple[Value, Value]:
        """Return the addresses of a block's header and of the block."""
        headers = index / self.blocks_per_header
        width = panel.e.isa.panel_width
        header = panel + headers * (self.header_and_blocks_bytes * width)
        blocks = index - headers * self.blocks_per_header
        return header, header + self.header_bytes * width + blocks * (self.block_bytes * width)

    def stored_zero_point(self, isa: Isa) -> int:
        """Return the zero point in memory, which is 0 where the dot product takes signed bytes."""
        signed = self.value_bits == 8 and takes_signed_bytes(isa, self.activation_bits)
        return 0 if signed else self.zero_point

    def tile_rows(self, isa: Isa) -> int:
        if not self.is_integer:
            return isa.float_rows
        return isa.byte_rows if self.activation_bits == 8 else isa.short_rows

    def tile_limits(self, isa: Isa) -> tuple[int, int]:
        """Return the most rows of one among several tiles, and of a group's only tile."""
        usual = self.tile_rows(isa)
        alone = max(usual, isa.lone_tile_rows) if self.is_integer else usual
        return usual, alone


def _layout_of(stored: StoredFormat) -> WeightFormat:
    if stored.name == "F32":
        return WeightFormat(stored.name, bits=32)
    if not stored.is_quantised:
        # Products of 16-bit integers are twice as fast as floats, and exact on every processor.
        return WeightFormat(stored.name, bits=16, activation_bits=16, scales_are_powers=True)
    bits = sum(stored.code_bits)
    return WeightFormat(
        stored.name,
        bits,
        zero_point=stored.zero_point,
        scales_per_block=QUANT_BLOCK // stored.group_values,
        blocks_per_header=stored.block_values // QUANT_BLOCK,
        has_minimum=stored.has_minimum,
        # With 8-bit weights, 8-bit activations would lose as much again as the format does.
        activation_bits=16 if bits == 8 else 8,
        table=stored.table,
        scales_are_powers=stored.scale_type == "e8m0",
        scale_place=_SCALE_PLACES.get(stored.name, "bytes"),
        least_scale=stored.group_scale_offset,
        scale_unit=stored.scale_unit,
        has_float_codes=stored.has_float_codes,
    )


FORMATS = {name: _layout_of(stored) for name, stored in KERNEL_FORMATS.items()}


def flips_for_scale(scale: Value) -> Value:
    """Return the signs that are stored flipped, to stand for a scale of four bits."""
    return (scale | (scale << 3)) & _FIRST_SIGNS


def _float_codes(pairs: Value, byte: int) -> Value:
    """Decode the low or the high byte of each 16-bit lane."""
    mantissas = (pairs if byte else pairs << 8).shifted_with_sign(11)
    shifts = (pairs >> 8 * byte) & 7
    if pairs.e.isa.lanes != 8:
        return mantissas << shifts
    # AVX2 cannot shift each 16-bit lane by an amount of its own.
    return mantissas * (look_up([1 << shift for shift in range(8)], shifts) & 0xFF)


class BlockReader:
    """Emits loads of one block for `lanes` columns, starting at `column` of the panel."""

    def __init__(
        self, layout: WeightFormat, header: Value, block: Value, column: Value | int, lanes: int
    ) -> None:
        self._layout = layout
        self._header = header
        self._block = block
        self._column = column
        self._lanes = lanes
        self._width = block.e.isa.panel_width

    def _field(self, base: Value, offset: Value | int, entry_bytes: int) -> Value:
        return base + offset * self._width + self._column * entry_bytes

    def word(self, index: Value | int) -> Value:
        field = self._field(self._block, index * 4 + self._layout.scale_bytes, 4)
        return field.load(I32, self._lanes)

    def _shorts(self, index: Value | int) -> Value:
        """Load a word in 16-bit lanes, so that LLVM can merge our shifts with the dot product's."""
        return self.word(index).view(vector(I16, 2 * self._lanes))

    def floats(self, index: int) -> Value:
        """Load the float32 weights of input `index`."""
        return self.word(index).convert("bitcast", F32)

    def quad(self, index: Value | int) -> Value:
        """Load the weights of input `4 * index` and the next three, one in each byte."""
        layout = self._layout
        bits = self._layout.bits
        if bits == 8:
            return self._shorts(index)
        low_bits = 4 if bits >= 4 else 2
        codes = self._plane(0, index, low_bits, 0)
        if bits > low_bits:
            codes |= self._plane(low_bits, index, bits - low_bits, low_bits)
        if not layout.table:
            return codes
        zero_point = layout.stored_zero_point(codes.e.isa)
        return look_up([value + zero_point for value in layout.table], codes)

    def operand(self, index: int) -> Value:
        """Load the weights that meet word `index` of 16-bit activations."""
        if self._layout.bits == 16:
            return self._shorts(index)
        if self._layout.has_float_codes:
            return _float_codes(self._shorts(index // 2), index % 2)
        return ShortDots.operand(self.quad(index // 2), index % 2)

    @cached_property
    def _signs_and_parities(self) -> tuple[Value, Value]:
        """The word of signs without the scale in it, and the bits that were flipped for that."""
        stored = self.word(SIGNS_WORD)
        # A byte has a weight of each quad, and a bit has a quad.
        folded = stored ^ (stored >> 16)
        folded ^= folded >> 8
        parities = (folded ^ (folded >> 1)) & _FIRST_SIGNS
        return (stored ^ parities).view(vector(I16, 2 * self._lanes)), parities

    def _plane(self, first_word: int, quad: Value | int, bits: int, shift: int) -> Value:
        """Load a quad's `bits` from the words that start at `first_word`, moved up by `shift`."""
        per_word = 8 // bits
        mask: int = 0x0101 * (2**bits - 1) << shift
        if first_word == SIGNS_WORD and self._layout.scale_place == "signs":
            word, _ = self._signs_and_parities
        else:
            number = quad // per_word if isinstance(quad, int) else quad / per_word
            word = self._shorts(number + first_word)
        if isinstance(quad, int):
            return (word << (shift - bits * (quad % per_word))) & mask
        lowest_bit = ((quad & (per_word - 1)) * bits).convert("trunc", I16)
        return (word >> lowest_bit << shift) & mask

    def scale(self, part: int) -> Value:
        if self._layout.has_integer_scales:
            return self.integer_scale(part).convert("sitofp", F32) * self.scale_factor()
        if self._layout.has_float_codes:
            return self._field(self._block, 0, 4).load(F32, self._lanes)
        if self._layout.scales_are_powers:
            exponent = self._field(self._block, 0, 1).load(I8, self._lanes).convert("zext", I32)
            return (exponent << 23).convert("bitcast", F32)
        return self._half(self._block, 0)

    def minimum(self, part: int) -> Value:
        if self._layout.has_integer_scales:
            return self.integer_minimum(part).convert("sitofp", F32) * self.minimum_factor()
        return self._half(self._block, 1)

    def integer_scale(self, part: Value | int) -> Value:
        layout = self._layout
        if layout.scale_place == "bytes":
            return self._field(self._block, part, 1).load(I8, self._lanes).convert("sext", I32)
        stored = self._nibble(part) if layout.scale_place == "nibbles" else self._scale_in_signs()
        return stored + stored + layout.least_scale

    def _nibble(self, part: Value | int) -> Value:
        number = self._block.e.constant(I64, part) if isinstance(part, int) else part
        pairs = self._field(self._block, number >> 1, 1).load(I8, self._lanes)
        return (pairs.convert("zext", I32) >> ((number & 1) * 4).convert("trunc", I32)) & 15

    def _scale_in_signs(self) -> Value:
        _, parities = self._signs_and_parities
        return (parities | (parities >> 3)) & 15

    def integer_minimum(self, part: int) -> Value:
        return self.integer_scale(self._layout.scales_per_block + part)

    def scale_factor(self) -> Value:
        factor = self._half(self._header, 0)
        return factor if self._layout.scale_unit == 1 else factor * self._layout.scale_unit

    def minimum_factor(self) -> Value:
        return self._half(self._header, 1)

    def _half(self, base: Value, index: int) -> Value:
        return self._field(base, 2 * index, 2).load_halves(self._lanes)
