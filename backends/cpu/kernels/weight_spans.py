"""One vector of a panel's columns over a span of 256 inputs, as the 8-bit matmul reads it.

A few rows read the packed weights. Many rows share a copy that is unpacked once.
"""

from __future__ import annotations

from backends.cpu.kernels import winograd
from backends.cpu.kernels.formats import (
    BLOCK_QUADS,
    SPAN_BLOCKS,
    SPAN_VALUES,
    BlockReader,
    WeightFormat,
)
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I16, I32, I64, Int, Pointer, Value

_MOST_GROUPS = 32
# An unpacked span is a list of fields, each a word for every column. It starts with the quads.
_SCALES = SPAN_VALUES // 4
_COLUMN_TERMS = _SCALES + _MOST_GROUPS
_MINIMUMS = _COLUMN_TERMS + _MOST_GROUPS
_SCALE_FACTOR = _MINIMUMS + _MOST_GROUPS
_MINIMUM_FACTOR = _SCALE_FACTOR + 1


def unpacked_bytes(isa: Isa) -> int:
    return (_MINIMUM_FACTOR + 1) * 4 * isa.panel_width


def multiplies_narrow(layout: WeightFormat, isa: Isa) -> bool:
    """Return whether scales are applied in 16 bits, which on x86 takes fewer instructions."""
    return layout.has_narrow_dots and isa.dot in ("vnni", "pmadd")


class PackedSpan:
    """Unpacks weights as they are read. A group is named by its block, and its part of that."""

    def __init__(self, layout: WeightFormat, span: Pointer, column: int) -> None:
        self._layout = layout
        self._span = span
        self._column = column
        # A reader keeps what all quads of its block need.
        self._readers: dict[Int, BlockReader] = {}

    def _block(self, index: Int | int) -> BlockReader:
        if isinstance(index, int):
            return self._new_reader(index)
        if index not in self._readers:
            self._readers[index] = self._new_reader(index)
        return self._readers[index]

    def _new_reader(self, index: Int | int) -> BlockReader:
        e = self._span.e
        number = e.constant(I64, index) if isinstance(index, int) else index
        # The mask changes nothing, but tells LLVM that no division is needed.
        number &= SPAN_BLOCKS - 1
        header, block = self._layout.block_at(self._span, number)
        return BlockReader(self._layout, header, block, self._column, e.isa.lanes)

    def quad(self, block: Int, index: Int | int) -> Value:
        return self._block(block).quad(index)

    def scale(self, block: Int, part: Int | int) -> Value:
        if not self._layout.has_integer_scales:
            return self._block(block).scale(0)
        scale = self._block(block).integer_scale(part)
        # A zero meets the high half of a narrow dot product, which only repeats its sign.
        return scale & 0xFFFF if multiplies_narrow(self._layout, scale.e.isa) else scale

    def quad_at(self, number: Int) -> Value:
        """Load a quad by its number in the span."""
        return self.quad(number / BLOCK_QUADS, number & (BLOCK_QUADS - 1))

    def scale_at(self, quad: Int) -> Value:
        """Load the scale of a quad, by its number in the span."""
        group = quad / (self._layout.group_values // 4)
        return self.scale(quad / BLOCK_QUADS, group & (self._layout.scales_per_block - 1))

    def column_term(self, block: Int, part: int) -> Value:
        first = part * self._layout.group_values // 4
        count = winograd.paired_quads(self._layout, block.e.isa)
        quads = [self.quad(block, first + index) for index in range(count)]
        return winograd.column_term(self._layout, quads)

    def float_minimum(self, block: Int) -> Value:
        return self._block(block).minimum(0)

    def minimum_pair(self, pair: int) -> Value:
        """Load the integer minimums of two groups, in the halves of each word."""
        places = (divmod(2 * pair + half, self._layout.scales_per_block) for half in range(2))
        even, odd = (self._block(block).integer_minimum(part) for block, part in places)
        return even | odd << 16

    def scale_factor(self) -> Value:
        return self._block(0).scale_factor()

    def minimum_factor(self) -> Value:
        return self._block(0).minimum_factor()


class UnpackedSpan:
    """Holds all that a `PackedSpan` gives."""

    def __init__(self, layout: WeightFormat, span: Pointer, column: int) -> None:
        self._layout = layout
        self._address = span + 4 * column
        self._isa = span.e.isa

    def _field(self, index: Int | int) -> Pointer:
        return self._address + index * (4 * self._isa.panel_width)

    def _group_field(self, first: int, block: Int, part: int) -> Pointer:
        return self._field(block * self._layout.scales_per_block + part + first)

    def _load_scale(self, field: Pointer) -> Value:
        return field.load(I32 if self._layout.has_integer_scales else F32, self._isa.lanes)

    def quad(self, block: Int, index: int) -> Value:
        return self.quad_at(block * BLOCK_QUADS + index)

    def scale(self, block: Int, part: int) -> Value:
        return self._load_scale(self._group_field(_SCALES, block, part))

    def quad_at(self, number: Int) -> Value:
        return self._field(number).load(I16, 2 * self._isa.lanes)

    def scale_at(self, quad: Int) -> Value:
        return self._load_scale(self._field(quad / (self._layout.group_values // 4) + _SCALES))

    def column_term(self, block: Int, part: int) -> Value:
        return self._group_field(_COLUMN_TERMS, block, part).load(I32, self._isa.lanes)

    def float_minimum(self, block: Int) -> Value:
        return self._field(block + _MINIMUMS).load(F32, self._isa.lanes)

    def minimum_pair(self, pair: int) -> Value:
        return self._field(_MINIMUMS + pair).load(I32, self._isa.lanes)

    def scale_factor(self) -> Value:
        return self._field(_SCALE_FACTOR).load(F32, self._isa.lanes)

    def minimum_factor(self) -> Value:
        return self._field(_MINIMUM_FACTOR).load(F32, self._isa.lanes)

    def write_block(self, block: Int, packed: PackedSpan) -> None:
        layout = self._layout
        first_quad = block * BLOCK_QUADS
        # All are read before any is written, or LLVM would have to read shared words again.
        fields = [
            (self._field(first_quad + index), packed.quad(block, index))
            for index in range(BLOCK_QUADS)
        ]
        for part in range(layout.scales_per_block):
            fields.append((self._group_field(_SCALES, block, part), packed.scale(block, part)))
            if winograd.paired_quads(layout, self._isa):
                term = packed.column_term(block, part)
                fields.append((self._group_field(_COLUMN_TERMS, block, part), term))
        if layout.has_minimum and not layout.has_integer_scales:
            fields.append((self._field(block + _MINIMUMS), packed.float_minimum(block)))
        for field, value in fields:
            field.store(value)

    def write_header(self, packed: PackedSpan) -> None:
        """Write a K-quant's factors, and the integer minimums of all its groups."""
        self._field(_SCALE_FACTOR).store(packed.scale_factor())
        if self._layout.has_minimum:
            self._field(_MINIMUM_FACTOR).store(packed.minimum_factor())
            for pair in range(self._layout.groups_per_span // 2):
                self._field(_MINIMUMS + pair).store(packed.minimum_pair(pair))
