"""A span of a panel as the dot product takes it, so that all tiles of rows share its unpacking.

It is a list of fields, each a word for every column of the panel. A group has its quads of weights,
then its scale. After all groups come the header's two factors, and then any minimums. Two integer
minimums share a word.
"""

from __future__ import annotations

from backends.cpu.kernels.formats import SPAN_VALUES, BlockReader, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I16, I32, Int, Pointer, Value


def _group_fields(layout: WeightFormat) -> int:
    return layout.group_values // 4 + 1


def _header_field(layout: WeightFormat) -> int:
    return SPAN_VALUES // layout.group_values * _group_fields(layout)


def multiplies_narrow(layout: WeightFormat, isa: Isa) -> bool:
    """Return whether scales are applied in 16 bits, which on x86 is over twice as fast as in 32."""
    return layout.has_narrow_dots and isa.dot in ("vnni", "pmadd")


def unpacked_bytes(layout: WeightFormat, isa: Isa) -> int:
    minimums = SPAN_VALUES // layout.group_values
    return (_header_field(layout) + 2 + minimums) * 4 * isa.panel_width


class UnpackedSpan:
    """One vector of columns, which starts at `address` in the first field."""

    def __init__(self, layout: WeightFormat, address: Pointer) -> None:
        self._layout = layout
        self._address = address
        self._lanes = address.e.isa.lanes
        self._field_bytes = 4 * address.e.isa.panel_width

    @staticmethod
    def places_of(layout: WeightFormat, quad: Value) -> tuple[Value, Value]:
        """Return the offsets of the fields with a quad of weights, and with its scale."""
        field_bytes = 4 * quad.e.isa.panel_width
        group = quad / (layout.group_values // 4)
        scale_field = (group + 1) * _group_fields(layout) - 1
        return (quad + group) * field_bytes, scale_field * field_bytes

    def _group_at(self, group: Int, field: int) -> Int:
        return (group * _group_fields(self._layout) + field) * self._field_bytes

    def _after_groups(self, field: Int | int) -> Pointer:
        return self._address + (field + _header_field(self._layout)) * self._field_bytes

    def quad_at(self, offset: Int) -> Value:
        return (self._address + offset).load(I16, 2 * self._lanes)

    def scale_at(self, offset: Int) -> Value:
        kind = I32 if self._layout.has_integer_scales else F32
        return (self._address + offset).load(kind, self._lanes)

    def quad(self, group: Int, index: int) -> Value:
        return self.quad_at(self._group_at(group, index))

    def scale(self, group: Int) -> Value:
        return self.scale_at(self._group_at(group, _group_fields(self._layout) - 1))

    def scale_factor(self) -> Value:
        return self._after_groups(0).load(F32, self._lanes)

    def minimum_factor(self) -> Value:
        return self._after_groups(1).load(F32, self._lanes)

    def minimum(self, group: Int) -> Value:
        return self._after_groups(group + 2).load(F32, self._lanes)

    def minimum_pair(self, pair: int) -> Value:
        return self._after_groups(pair + 2).load(I32, self._lanes)

    def write_block(self, index: Int, reader: BlockReader) -> None:
        """Unpack one block's quads and scales, and any float minimum."""
        layout = self._layout
        quads = layout.group_values // 4
        for part in range(layout.scales_per_block):
            fields = [reader.quad(part * quads + quad) for quad in range(quads)]
            if not layout.has_integer_scales:
                fields.append(reader.scale(part))
            elif multiplies_narrow(layout, self._address.e.isa):
                # The zero meets the high half of a dot product, which only repeats its sign.
                fields.append(reader.integer_scale(part) & 0xFFFF)
            else:
                fields.append(reader.integer_scale(part))
            group = index * layout.scales_per_block + part
            for number, field in enumerate(fields):
                (self._address + self._group_at(group, number)).store(field)
        if layout.has_minimum and not layout.has_integer_scales:
            self._after_groups(index + 2).store(reader.minimum(0))

    def write_header(self, readers: list[BlockReader]) -> None:
        """Unpack a K-quant's factors, and the integer minimums of all its blocks."""
        layout = self._layout
        self._after_groups(0).store(readers[0].scale_factor())
        if not layout.has_minimum:
            return
        self._after_groups(1).store(readers[0].minimum_factor())
        parts = range(layout.scales_per_block)
        minimums = [reader.integer_minimum(part) for reader in readers for part in parts]
        for pair, (even, odd) in enumerate(zip(minimums[::2], minimums[1::2], strict=True)):
            self._after_groups(pair + 2).store(even | odd << 16)
