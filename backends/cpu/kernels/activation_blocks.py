"""A block of 32 activations in 16 bits: how it is written, and how it is read.

It has the integers, their scale, and then an offset for each of the weights' scales. An offset
takes the weights' zero point or minimum back out.
"""

from __future__ import annotations

from backends.cpu.kernels.dot import LARGEST_SHORT, ShortDots
from backends.cpu.kernels.formats import QUANT_BLOCK, WeightFormat
from backends.cpu.kernels.rounding import to_bounded_shorts, to_integers
from backends.cpu.kernels.vector import F32, I16, I32, Pointer, Value

_SCALE_AT = 2 * QUANT_BLOCK
_OFFSETS_AT = _SCALE_AT + 4


def block_bytes(layout: WeightFormat) -> int:
    """Return the size of one block of activations, which for float weights are floats."""
    if not layout.is_integer:
        return 4 * QUANT_BLOCK
    offsets = 0 if layout.has_short_weights else layout.scales_per_block
    return _OFFSETS_AT + 4 * offsets


class ActivationBlock:
    """Emits a block's loads and stores. A group is the inputs that share a scale of the weights."""

    def __init__(self, layout: WeightFormat, address: Pointer) -> None:
        self._layout = layout
        self._address = address

    def _offset_field(self, group: int) -> Pointer:
        return self._address + _OFFSETS_AT + 4 * group

    def word(self, index: int) -> Value:
        return (self._address + 4 * index).load(I32)

    def scale(self) -> Value:
        return (self._address + _SCALE_AT).load(F32)

    def minimum_factor(self, group: int) -> Value:
        return self._offset_field(group).load(F32)

    def zero_point_offset(self, group: int) -> Value:
        return self._offset_field(group).load(I32)

    def write(self, source: Pointer) -> None:
        """Round 32 floats into this block."""
        values = source.load(F32, QUANT_BLOCK)
        if self._layout.has_short_weights:
            integers, scale = to_bounded_shorts(values)
            self._address.store(integers.convert("trunc", I16))
        else:
            integers, scale = to_integers(values, LARGEST_SHORT)
            self._address.store(ShortDots.arrange(integers))
            self._write_offsets(integers, scale)
        (self._address + _SCALE_AT).store(scale)

    def _write_offsets(self, integers: Value, scale: Value) -> None:
        layout = self._layout
        for group in range(layout.scales_per_block):
            first = group * layout.group_values
            total = integers.pick(range(first, first + layout.group_values)).total()
            if layout.has_minimum:
                offset = total.convert("sitofp", F32) * scale * -1.0
            else:
                # An integer, because the zero point of 8-bit weights varies with the processor.
                offset = total * -layout.stored_zero_point(scale.e.isa)
            self._offset_field(group).store(offset)
