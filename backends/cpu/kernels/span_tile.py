"""The inner loops of the 8-bit matmul: a few rows times one unpacked span of a panel."""

from __future__ import annotations

from collections.abc import Callable

from backends.cpu.kernels.activation_spans import (
    HIGH_SHIFT,
    ActivationSpan,
    outlier_count,
    span_bytes,
)
from backends.cpu.kernels.dot import ByteDots, add_pair_products
from backends.cpu.kernels.formats import SPAN_VALUES, WeightFormat
from backends.cpu.kernels.unpacked import UnpackedSpan, multiplies_narrow
from backends.cpu.kernels.vector import F32, I32, Int, Pointer, Value, Variable, vector


class SpanTile:
    """Sums a span's products, in steps of the activations. A K-quant's sums are exact integers."""

    def __init__(
        self, layout: WeightFormat, rows: int, unpacked: Pointer, activations: Pointer
    ) -> None:
        e = self._e = unpacked.e
        self._layout = layout
        self._lanes = e.isa.lanes
        self._offsets = range(0, 4 * e.isa.panel_width, 4 * self._lanes)
        self._columns = [UnpackedSpan(layout, unpacked + offset) for offset in self._offsets]
        size = span_bytes(layout)
        self._rows = [ActivationSpan(layout, activations + row * size) for row in range(rows)]
        zero = e.constant(vector(I32 if layout.has_integer_scales else F32, self._lanes), 0)
        self._sums = [[Variable(zero) for _ in self._columns] for _ in self._rows]

    def add_outliers(self) -> None:
        """Add the products of the high bytes. These come first, since they shift the sums."""
        with self._e.loop(0, outlier_count(self._layout)) as number:
            for row, sums in zip(self._rows, self._sums, strict=True):
                outlier = row.outlier(number)
                dots = self._start_dots(outlier.zero_point_offset())
                operands = [column.quad_at(outlier.operand_at()) for column in self._columns]
                dots.add(operands, outlier.high_bytes().splat(self._lanes))
                scales = [column.scale_at(outlier.scale_at()) for column in self._columns]
                self._add_scaled(sums, dots, scales)
        for sums in self._sums:
            for total in sums:
                total.set(total.get() * 2**HIGH_SHIFT)

    def add_groups(self, blocks: Int, before_each_block: Callable[[Int], None]) -> None:
        """Add the products of the low bytes."""
        per_block = self._layout.scales_per_block
        with self._e.loop(0, blocks) as block:
            before_each_block(block)
            for part in range(per_block):
                self._add_group(block * per_block + part)

    def _add_group(self, group: Int) -> None:
        layout = self._layout
        quads = layout.group_values // 4
        dots = [self._start_dots(row.zero_point_offset(group)) for row in self._rows]
        for index in range(quads):
            operands = [column.quad(group, index) for column in self._columns]
            for row, row_dots in zip(self._rows, dots, strict=True):
                row_dots.add(operands, row.quad(group * quads + index).splat(self._lanes))
        scales = [column.scale(group) for column in self._columns]
        for sums, row_dots in zip(self._sums, dots, strict=True):
            self._add_scaled(sums, row_dots, scales)
        if layout.has_minimum and not layout.has_integer_scales:
            minimums = [column.minimum(group) for column in self._columns]
            for row, sums in zip(self._rows, self._sums, strict=True):
                for total, minimum in zip(sums, minimums, strict=True):
                    total.add_product(minimum, row.negated_sum(group))

    def _start_dots(self, zero_point_offset: Value) -> ByteDots:
        has_offset = self._layout.stored_zero_point(self._e.isa) != 0
        start = zero_point_offset if has_offset else self._e.constant(I32, 0)
        return ByteDots([start.splat(self._lanes)] * len(self._columns), self._layout.value_bits)

    def _add_scaled(self, sums: list[Variable], dots: ByteDots, scales: list[Value]) -> None:
        for total, dot, scale in zip(sums, dots.totals(), scales, strict=True):
            if not self._layout.has_integer_scales:
                total.add_product(dot.convert("sitofp", F32), scale)
            elif multiplies_narrow(self._layout, self._e.isa):
                total.set(add_pair_products([total.get()], [dot], scale)[0])
            else:
                total.set((total.get() + dot * scale).pinned())

    def finish(self, start: Pointer, start_stride: Int, target: Pointer) -> None:
        """Add the span's products to the rows of floats at `start`, and store them at `target`."""
        for number, (row, sums) in enumerate(zip(self._rows, self._sums, strict=True)):
            for offset, product in zip(self._offsets, self._in_floats(row, sums), strict=True):
                earlier = (start + start_stride * number + offset).load(F32, self._lanes)
                (target + self._offsets.stop * number + offset).store(
                    product.fma(row.scale(), earlier)
                )

    def _in_floats(self, row: ActivationSpan, sums: list[Variable]) -> list[Value]:
        """Return a row's sums with a K-quant's factors and minimums applied."""
        products = [total.get() for total in sums]
        if not self._layout.has_integer_scales:
            return products
        products = [
            product.convert("sitofp", F32) * column.scale_factor()
            for product, column in zip(products, self._columns, strict=True)
        ]
        if not self._layout.has_minimum:
            return products
        offsets = [self._e.constant(vector(I32, self._lanes), 0)] * len(self._columns)
        for pair in range(SPAN_VALUES // self._layout.group_values // 2):
            minimums = [column.minimum_pair(pair) for column in self._columns]
            group_sums = row.negated_sum_pair(pair).splat(self._lanes)
            offsets = add_pair_products(offsets, minimums, group_sums)
        return [
            offset.convert("sitofp", F32).fma(column.minimum_factor(), product)
            for offset, column, product in zip(offsets, self._columns, products, strict=True)
        ]
