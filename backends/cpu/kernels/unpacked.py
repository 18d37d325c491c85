"""Integer weights as the dot product takes them, so that many tiles of rows share their unpacking.

An unpacked block is a list of fields, each a word for every column of the panel: the operands,
the scales, then any minimums.
"""

from __future__ import annotations

from backends.cpu.kernels.formats import BlockReader, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I16, Pointer, Value


def unpacked_bytes(layout: WeightFormat, isa: Isa) -> int:
    factors = layout.scales_per_block * (1 + layout.has_minimum)
    return (layout.operands + factors) * 4 * isa.panel_width


class PackedBlock(BlockReader):
    """Unpacks each operand as it is used, and leaves it at `operands` for the outliers."""

    def __init__(
        self, layout: WeightFormat, header: Pointer, block: Pointer, column: int, kept: Pointer
    ) -> None:
        super().__init__(layout, header, block, column, kept.e.isa.lanes)
        self.operands = kept + 4 * column

    def operand(self, index: int) -> Value:
        operand = super().operand(index)
        if self._layout.activation_bits == 8:
            (self.operands + index * 4 * self._width).store(operand)
        return operand


class UnpackedBlock:
    """One vector of columns, which starts at `operands` in the first field."""

    def __init__(self, layout: WeightFormat, operands: Pointer) -> None:
        self._layout, self.operands, self._isa = layout, operands, operands.e.isa

    def _field(self, index: int) -> Pointer:
        return self.operands + index * 4 * self._isa.panel_width

    def operand(self, index: int) -> Value:
        return self._field(index).load(I16, 2 * self._isa.lanes)

    def scale(self, part: int) -> Value:
        return self._field(self._layout.operands + part).load(F32, self._isa.lanes)

    def minimum(self, part: int) -> Value:
        return self.scale(self._layout.scales_per_block + part)

    def write(self, reader: BlockReader) -> None:
        layout = self._layout
        parts = range(layout.scales_per_block)
        fields = [reader.operand(index) for index in range(layout.operands)]
        fields += [reader.scale(part) for part in parts]
        fields += [reader.minimum(part) for part in parts if layout.has_minimum]
        for index, field in enumerate(fields):
            self._field(index).store(field)
