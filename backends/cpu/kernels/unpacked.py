"""Integer weights as the dot product takes them, so that many tiles of rows share their unpacking.

An unpacked block is a list of fields, each a word for every column of the panel: the operands,
the scales, any minimums, then for some formats the singles: each input's weight as an outlier
meets it.
"""

from __future__ import annotations

from backends.cpu.kernels.activation_blocks import ActivationBlock, outlier_mask, outlier_weights
from backends.cpu.kernels.formats import QUANT_BLOCK, BlockReader, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I16, I32, Pointer, Value


def _factors(layout: WeightFormat) -> int:
    return layout.scales_per_block * layout.factors_per_scale


def has_singles(layout: WeightFormat) -> bool:
    """Return whether an unpacked block also holds each input's weights alone."""
    # They pay where an outlier's weights take longer to pick, or a block has two outliers.
    return layout.activation_bits == 8 and (layout.value_bits == 8 or layout.scales_per_block > 1)


def unpacked_bytes(layout: WeightFormat, isa: Isa) -> int:
    singles = QUANT_BLOCK if has_singles(layout) else 0
    return (layout.operands + _factors(layout) + singles) * 4 * isa.panel_width


class PackedBlock(BlockReader):
    """Unpacks each operand as it is used, and leaves it in `kept` for the outliers."""

    def __init__(
        self, layout: WeightFormat, header: Pointer, block: Pointer, column: int, kept: Pointer
    ) -> None:
        super().__init__(layout, header, block, column, kept.e.isa.lanes)
        self._kept = kept + 4 * column

    def operand(self, index: int) -> Value:
        operand = super().operand(index)
        if self._layout.activation_bits == 8:
            (self._kept + index * 4 * self._width).store(operand)
        return operand

    def outlier_weights(self, row: ActivationBlock, part: int) -> Value:
        return row.outlier_weights(part, self._kept)


class UnpackedBlock:
    """One vector of columns, which starts at `address` in the first field."""

    def __init__(self, layout: WeightFormat, address: Pointer) -> None:
        self._layout = layout
        self._address = address
        self._isa = address.e.isa

    def _field(self, index: int) -> Pointer:
        return self._address + index * 4 * self._isa.panel_width

    def operand(self, index: int) -> Value:
        return self._field(index).load(I16, 2 * self._isa.lanes)

    def scale(self, part: int) -> Value:
        return self._field(self._layout.operands + part).load(F32, self._isa.lanes)

    def minimum(self, part: int) -> Value:
        return self.scale(self._layout.scales_per_block + part)

    def outlier_weights(self, row: ActivationBlock, part: int) -> Value:
        if not has_singles(self._layout):
            return row.outlier_weights(part, self._address)
        singles = self._field(self._layout.operands + _factors(self._layout))
        return (singles + row.outlier_offset(part)).load(F32, self._isa.lanes)

    def write(self, reader: BlockReader) -> None:
        layout = self._layout
        parts = range(layout.scales_per_block)
        fields = [reader.operand(index) for index in range(layout.operands)]
        fields += [reader.scale(part) for part in parts]
        if layout.has_minimum:
            fields += [reader.minimum(part) for part in parts]
        if has_singles(layout):
            for index in range(QUANT_BLOCK):
                mask = outlier_mask(layout, self._address.e.constant(I32, index))
                fields.append(outlier_weights(layout, fields[index // 4], mask))
        for index, field in enumerate(fields):
            self._field(index).store(field)
