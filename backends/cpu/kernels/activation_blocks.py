"""A block of 32 activations as integers with a scale: how it is written, and how it is read.

    16 bits   values, scale, then an offset for each of the weights' scales
    8 bits    values, scale, then for each of the weights' scales an offset and an outlier

An offset takes the weights' zero point or minimum back out. The outlier is the largest value. It
stays a float, because it is often so large that eight bits would leave little of the others.
"""

from __future__ import annotations

from backends.cpu.kernels.dot import LARGEST_BYTE, LARGEST_SHORT, ShortDots, to_integers
from backends.cpu.kernels.formats import QUANT_BLOCK, WeightFormat
from backends.cpu.kernels.vector import F32, I8, I16, I32, I64, Pointer, Value, vector


def _scale_at(layout: WeightFormat) -> int:
    return QUANT_BLOCK * layout.activation_bits // 8


def _part_at(layout: WeightFormat, part: int) -> int:
    outlier_bytes = 12 if layout.activation_bits == 8 else 0
    return _scale_at(layout) + 4 + part * (4 + outlier_bytes)


def activation_bytes(layout: WeightFormat) -> int:
    """Return the size of one block of activations."""
    return _part_at(layout, layout.scales_per_block) if layout.is_integer else _scale_at(layout)


def outlier_mask(layout: WeightFormat, index: Value) -> Value:
    """Return the mask of an input's byte in its quad, or for 8-bit weights its shift to the top."""
    shift = (index & 3) * 8
    return shift.match(24) - shift if layout.value_bits == 8 else shift.match(0x7F) << shift


def outlier_weights(layout: WeightFormat, quad: Value, mask: Value) -> Value:
    """Pick one input's weights from a quad, unshifted: the outlier's factor makes up for that."""
    word = quad.view(vector(I32, quad.e.isa.lanes))
    if layout.value_bits < 8:
        return (word & mask).convert("sitofp", F32)
    # Signed on every processor, so that the floats are the same.
    sign = -(1 << 31) if layout.stored_zero_point(quad.e.isa) else 0
    return (((word << mask) & -(1 << 24)) ^ sign).convert("sitofp", F32)


class ActivationBlock:
    """Emits a block's loads and stores. A part is the inputs that share a scale of the weights."""

    def __init__(self, layout: WeightFormat, address: Pointer) -> None:
        self._layout = layout
        self._address = address
        size = QUANT_BLOCK // layout.scales_per_block
        self._parts = [range(start, start + size) for start in range(0, QUANT_BLOCK, size)]

    def _field(self, part: int, index: int) -> Pointer:
        return self._address + _part_at(self._layout, part) + 4 * index

    def word(self, index: int) -> Value:
        return (self._address + 4 * index).load(I32)

    def scale(self) -> Value:
        return (self._address + _scale_at(self._layout)).load(F32)

    def offset(self, part: int) -> Value:
        return self._field(part, 0).load(F32)

    def integer_offset(self, part: int) -> Value:
        return self._field(part, 0).load(I32)

    def outlier_factor(self, part: int) -> Value:
        return self._field(part, 1).load(F32)

    def outlier_offset(self, part: int) -> Value:
        """Load the offset of the outlier's input among fields that have a word for each column."""
        return (self._field(part, 2) + 2).load(I16).convert("zext", I64)

    def outlier_weights(self, part: int, quads: Pointer) -> Value:
        quad = quads + self._field(part, 2).load(I16).convert("zext", I64)
        mask = self._field(part, 3).load(I32)
        return outlier_weights(self._layout, quad.load(I32, quads.e.isa.lanes), mask)

    def write(self, source: Pointer) -> None:
        """Quantise 32 floats into this block."""
        write = self._write_bytes if self._layout.activation_bits == 8 else self._write_shorts
        (self._address + _scale_at(self._layout)).store(write(source))

    def _write_shorts(self, source: Pointer) -> Value:
        integers, scale = to_integers(source.load(F32, QUANT_BLOCK), LARGEST_SHORT)
        self._address.store(ShortDots.arrange(integers))
        for part, inputs in enumerate(self._parts):
            total = integers.pick(inputs).total()
            if self._layout.has_minimum:
                self._field(part, 0).store(total.convert("sitofp", F32) * scale * -1.0)
            else:
                # An integer, because the zero point of 8-bit weights varies with the processor.
                self._field(part, 0).store(total * -self._layout.stored_zero_point(source.e.isa))
        return scale

    def _write_bytes(self, source: Pointer) -> Value:
        layout = self._layout
        values = source.load(F32, QUANT_BLOCK)
        numbers = source.e.lane_numbers(QUANT_BLOCK)
        # The low bits of a magnitude make way for its index, so the largest one says where it is.
        keys = (values.convert("bitcast", I32) & 0x7FFFFFFF & -QUANT_BLOCK) | numbers
        indices = [keys.pick(inputs).largest() & (QUANT_BLOCK - 1) for inputs in self._parts]
        for index in indices:
            values = values.where(numbers.compare("!=", index), 0.0)
        integers, scale = to_integers(values, LARGEST_BYTE)
        self._address.store(integers.convert("trunc", I8))
        for part, (inputs, index) in enumerate(zip(self._parts, indices, strict=True)):
            outlier = (source + index * 4).load(F32)
            total = integers.pick(inputs).total()
            shift = (index & 3) * 8
            if layout.value_bits == 8:
                offset = total * -layout.stored_zero_point(source.e.isa)
                factor = outlier * 2.0**-24
            else:
                whole = total.convert("sitofp", F32).fma(scale, outlier)
                offset = whole * (-1 if layout.has_minimum else -layout.zero_point)
                factor = outlier / (shift.match(1) << shift).convert("sitofp", F32)
            # The offsets of the outlier's quad and of its input, in the two halves of a word.
            places = (index >> 2 | index << 16) * (4 * source.e.isa.panel_width)
            fields = offset, factor, places, outlier_mask(layout, index)
            for number, field in enumerate(fields):
                self._field(part, number).store(field)
        return scale
