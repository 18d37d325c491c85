"""Rearranges stored rows into the panels that `formats` describes, one column at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from backends.cpu.kernels.dot import LARGEST_SHORT
from backends.cpu.kernels.formats import (
    BLOCK_QUADS,
    QUANT_BLOCK,
    SIGNS_WORD,
    WeightFormat,
    flips_for_scale,
)
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import read, share
from backends.cpu.kernels.rounding import bounded_step, nan_if_broken, rounded
from backends.cpu.kernels.vector import (
    F32,
    I8,
    I16,
    I32,
    Emitter,
    Int,
    Pointer,
    Value,
    vector,
)
from backends.weights.formats import KERNEL_FORMATS, BitField, SixBitPairs, StoredFormat

_EACH_BYTE = 0x01010101
_HALF_SIGN = -0x8000
_MANTISSA_BITS = 23


def stored_bytes(layout: WeightFormat) -> int:
    """Return how much of a stored row becomes one header with its blocks."""
    stored = KERNEL_FORMATS[layout.name]
    return QUANT_BLOCK * layout.blocks_per_header // stored.block_values * stored.plain_bytes


def _either(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.or_, values)


class _StoredBlock:
    """Emits loads from one block of a quantised format, as its file has it."""

    def __init__(self, stored: StoredFormat, address: Pointer) -> None:
        self._stored = stored
        self._address = address

    def _byte(self, offset: int) -> Value:
        return (self._address + offset).load(I8).convert("zext", I32)

    @staticmethod
    def _place(field: BitField, index: int) -> tuple[int, int]:
        """Return the byte that holds a field's number, and that number's lowest bit."""
        run, in_run = divmod(index, field.run)
        whole_runs, turn = divmod(run, 8 // field.bits)
        return field.start + whole_runs * field.run + in_run, turn * field.bits

    def _number(self, field: BitField, index: int) -> Value:
        offset, shift = self._place(field, index)
        return (self._byte(offset) >> shift) & field.mask

    def _joined_number(self, fields: tuple[BitField, ...], index: int) -> Value:
        number = self._number(fields[0], index)
        shift = fields[0].bits
        for field in fields[1:]:
            number |= self._number(field, index) << shift
            shift += field.bits
        return number

    def _four_numbers(self, field: BitField, quad: int) -> Value:
        """Load four consecutive numbers, one into each byte."""
        if field.bits < 8 and field.run % 4:
            return _either(self._number(field, 4 * quad + byte) << 8 * byte for byte in range(4))
        offset, shift = self._place(field, 4 * quad)
        return ((self._address + offset).load(I32) >> shift) & _EACH_BYTE * field.mask

    def quad(self, plane: int, index: int) -> Value:
        """Load the low bits of four codes, or from plane 1 their high bits."""
        return self._four_numbers(self._stored.codes[plane], index)

    def factors(self) -> list[Value]:
        """Load the block's scale, and any minimum."""
        stored = self._stored
        if stored.scale_type == "e8m0":
            # The table has twice the values. The two smallest powers, below 1e-38, become zero.
            return [(self._byte(stored.scale_at) - 1).at_least(0).convert("trunc", I8)]
        scale = (self._address + stored.scale_at).load(
            I32 if stored.scale_type == "float32" else I16
        )
        if stored.minimum_at is None:
            return [scale]
        minimum = (self._address + stored.minimum_at).load(I16)
        # The kernels subtract a minimum, as only the formats with groups do.
        return [scale, minimum if stored.group_scales else minimum ^ _HALF_SIGN]

    def group_number(self, group: int) -> Value:
        """Load the number that a group has for its scale."""
        assert not isinstance(self._stored.group_scales, SixBitPairs)
        return self._joined_number(self._stored.group_scales, group)

    def group_factor(self, group: int, *, is_minimum: bool) -> Value:
        """Load a group's integer scale or minimum, as a signed byte."""
        stored = self._stored
        if isinstance(stored.group_scales, SixBitPairs):
            number = self._six_bits(stored.group_scales.start, group, is_minimum=is_minimum)
        else:
            # The minimums follow all the scales.
            first = stored.block_values // stored.group_values if is_minimum else 0
            number = self.group_number(first + group)
        return (number * stored.group_scale_step + stored.group_scale_offset).convert("trunc", I8)

    def _six_bits(self, start: int, group: int, *, is_minimum: bool) -> Value:
        """The first four have a byte each. The others have a nibble, and those bytes' top bits."""
        byte = self._byte(start + (4 if is_minimum else 0) + group % 4)
        if group < 4:
            return byte & 0x3F
        nibbles = self._byte(start + 4 + group)
        return (nibbles >> 4 if is_minimum else nibbles & 0xF) | (byte >> 6) << 4


def _quantised_fields(layout: WeightFormat, source: Pointer) -> list[Value]:
    block = _StoredBlock(KERNEL_FORMATS[layout.name], source)
    fields = block.factors()
    for index in range(layout.blocks_per_header):
        groups = range(index * layout.scales_per_block, (index + 1) * layout.scales_per_block)
        words = _code_words(layout, block, index)
        if layout.scale_place == "signs":
            words[SIGNS_WORD] ^= flips_for_scale(block.group_number(index))
        elif layout.scale_place == "nibbles":
            for group in groups[::2]:
                pair = block.group_number(group) | block.group_number(group + 1) << 4
                fields.append(pair.convert("trunc", I8))
        elif layout.has_integer_scales:
            fields += [block.group_factor(group, is_minimum=False) for group in groups]
            if layout.has_minimum:
                fields += [block.group_factor(group, is_minimum=True) for group in groups]
        fields += words
    return fields


def _code_words(layout: WeightFormat, block: _StoredBlock, index: int) -> list[Value]:
    """Return the words with the codes of one block of 32."""
    words = []
    for plane, bits in enumerate(KERNEL_FORMATS[layout.name].code_bits):
        # Consecutive quads share the four bytes of a word, low bits first.
        per_word = 8 // bits
        for first in range(index * BLOCK_QUADS, (index + 1) * BLOCK_QUADS, per_word):
            quads = (block.quad(plane, first + turn) << bits * turn for turn in range(per_word))
            words.append(_either(quads))
    if layout.has_float_codes:
        return [word.view(vector(I8, 4)).pick([0, 2, 1, 3]).view(I32) for word in words]
    if layout.bits == 8:
        # Q8_0's codes are stored signed: flipping the top bit adds the zero point.
        return [word ^ _EACH_BYTE * layout.stored_zero_point(word.e.isa) for word in words]
    return words


def _short_fields(layout: WeightFormat, source: Pointer) -> list[Value]:
    """Turn 16-bit floats into integers. The scale is a power of two, so most stay exact."""
    if layout.name == "F16":
        values = source.load_halves(QUANT_BLOCK)
    else:
        values = (source.load(I16, QUANT_BLOCK).convert("zext", I32) << 16).convert("bitcast", F32)
    # Without its sign, which for NaN varies with the processor.
    least_step = (bounded_step(values) + nan_if_broken(values)).convert("bitcast", I32) & 0x7FFFFFFF
    # Rounded up. A block that is not finite gets an infinite scale.
    exponent = ((least_step + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS).at_most(0xFF)
    step = (exponent << _MANTISSA_BITS).convert("bitcast", F32)
    integers = rounded(values, step, LARGEST_SHORT).convert("trunc", I16)
    words = integers.view(vector(I32, QUANT_BLOCK // 2))
    return [exponent.convert("trunc", I8), *(words.lane(word) for word in range(words.lanes))]


@microkernel
def repack_columns(
    e: Emitter, variant: Variant, source: Pointer, row_bytes: Int, target: Pointer
) -> None:
    """Write one header with its blocks, for all columns of a panel."""
    layout = variant.layout
    with e.loop(0, e.isa.panel_width) as column:
        row = source + column * row_bytes
        if not layout.is_integer:
            fields = [(row + 4 * index).load(I32) for index in range(QUANT_BLOCK)]
        elif layout.bits == 16:
            fields = _short_fields(layout, row)
        else:
            fields = _quantised_fields(layout, row)
        offset = 0
        for field in fields:
            size = field.type.width // 8
            (target + offset + column * size).store(field)
            offset += size * e.isa.panel_width


class RepackArguments(NamedTuple):
    rows: int  # Whole panels of them, each of whole blocks.
    row_bytes: int
    target: int
    panels: int


def repack(variant: Variant) -> Kernel:
    tag = str(variant)
    width = variant.isa.panel_width
    source_step = stored_bytes(variant.layout)
    target_step = variant.layout.header_and_blocks_bytes * width

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(RepackArguments, arguments)
        headers = args.row_bytes // source_step
        start, stop = share(args.panels * headers, task, tasks)
        for index in range(start, stop):
            panel, header = divmod(index, headers)
            source = args.rows + panel * width * args.row_bytes + header * source_step
            target = args.target + index * target_step
            repack_columns(tag, source, args.row_bytes, target)

    return kernel
