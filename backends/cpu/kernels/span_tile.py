"""The inner loops of the 8-bit matmul: a few rows times one span of a panel."""

from __future__ import annotations

from collections.abc import Sequence

from backends.cpu.kernels import winograd
from backends.cpu.kernels.activation_spans import (
    HIGH_SHIFT,
    ActivationSpan,
    span_bytes,
)
from backends.cpu.kernels.dot import ByteDots, add_pair_products
from backends.cpu.kernels.formats import BLOCK_QUADS, WeightFormat
from backends.cpu.kernels.vector import F32, I32, Int, Pointer, Value, Variable, vector
from backends.cpu.kernels.weight_spans import PackedSpan, UnpackedSpan, multiplies_narrow


class SpanTile:
    """Sums a span's products, in steps of the activations. A K-quant's sums are exact integers."""

    def __init__(
        self,
        layout: WeightFormat,
        columns: Sequence[PackedSpan | UnpackedSpan],
        activations: Pointer,
        rows: int,
    ) -> None:
        e = self._e = activations.e
        self._layout = layout
        self._lanes = e.isa.lanes
        self._columns = columns
        self._unpacked = [column for column in columns if isinstance(column, UnpackedSpan)]
        self._paired_quads = winograd.paired_quads(layout, e.isa) if self._unpacked else 0
        size = span_bytes(layout)
        self._rows = [ActivationSpan(layout, activations + row * size) for row in range(rows)]
        self._sums = self._zero_sums()
        # Of the outliers' high bytes, until they are added to the others.
        self._high_sums = self._zero_sums()

    def _zero_sums(self) -> list[list[Variable]]:
        kind = I32 if self._layout.has_integer_scales else F32
        zero = self._e.constant(vector(kind, self._lanes), 0)
        return [[Variable(zero) for _ in self._columns] for _ in self._rows]

    def add_outlier(self, number: Int) -> None:
        """Add the products of one outlier's high bytes."""
        has_offset = self._layout.stored_zero_point(self._e.isa) != 0
        for row, sums in zip(self._rows, self._high_sums, strict=True):
            outlier = row.outlier(number)
            dots = self._start_dots(outlier.offset() if has_offset else None)
            quads = [column.quad_at(outlier.quad()) for column in self._columns]
            dots.add(quads, outlier.high_bytes().splat(self._lanes))
            scales = [column.scale_at(outlier.quad()) for column in self._columns]
            self._add_scaled(sums, dots.totals(), scales)

    def end_outliers(self) -> None:
        """Free the registers of integer high sums. Floats must wait, so as to keep their order."""
        if self._layout.has_integer_scales:
            self._add_high_sums()

    def _add_high_sums(self) -> None:
        for sums, high_sums in zip(self._sums, self._high_sums, strict=True):
            for total, high in zip(sums, high_sums, strict=True):
                total.set(total.get() + high.get() * 2**HIGH_SHIFT)

    def add_block(self, block: Int) -> None:
        """Add the products of a block's low bytes."""
        layout = self._layout
        for part in range(layout.scales_per_block):
            products = self._group_products(block, part)
            scales = [column.scale(block, part) for column in self._columns]
            for sums, of_row in zip(self._sums, products, strict=True):
                self._add_scaled(sums, of_row, scales)
        if layout.has_minimum and not layout.has_integer_scales:
            minimums = [column.float_minimum(block) for column in self._columns]
            for row, sums in zip(self._rows, self._sums, strict=True):
                for total, minimum in zip(sums, minimums, strict=True):
                    total.add_product(minimum, row.negated_sum(block))

    def _group_products(self, block: Int, part: int) -> list[list[Value]]:
        """Return a group's dot products, by row and vector of columns."""
        layout = self._layout
        group = block * layout.scales_per_block + part
        has_offset = self._paired_quads or layout.stored_zero_point(self._e.isa)
        dots = [self._start_dots(row.offset(group) if has_offset else None) for row in self._rows]

        def weights(index: int) -> list[Value]:
            return [column.quad(block, index) for column in self._columns]

        def activations(row: ActivationSpan, index: int) -> Value:
            return row.quad(block * BLOCK_QUADS + index).splat(self._lanes)

        quads = layout.group_values // 4
        first = part * quads
        for index in range(first, first + self._paired_quads, 2):
            pair = [weights(index), weights(index + 1)]
            for row, row_dots in zip(self._rows, dots, strict=True):
                winograd.add_pair(
                    row_dots, pair, activations(row, index), activations(row, index + 1)
                )
        for index in range(first + self._paired_quads, first + quads):
            operands = weights(index)
            for row, row_dots in zip(self._rows, dots, strict=True):
                row_dots.add(operands, activations(row, index))
        products = [row_dots.totals() for row_dots in dots]
        if not self._paired_quads:
            return products
        terms = [column.column_term(block, part) for column in self._unpacked]
        return [[dot + term for dot, term in zip(row, terms, strict=True)] for row in products]

    def _start_dots(self, offset: Value | None) -> ByteDots:
        start = (offset or self._e.constant(I32, 0)).splat(self._lanes)
        return ByteDots([start] * len(self._columns), self._layout.value_bits)

    def _add_scaled(self, sums: list[Variable], dots: list[Value], scales: list[Value]) -> None:
        for total, dot, scale in zip(sums, dots, scales, strict=True):
            if not self._layout.has_integer_scales:
                total.add_product(dot.convert("sitofp", F32), scale)
            elif multiplies_narrow(self._layout, self._e.isa):
                total.set(add_pair_products([total.get()], [dot], scale)[0])
            else:
                total.set((total.get() + dot * scale).pinned())

    def finish(self, start: Pointer, start_stride: Int, target: Pointer) -> None:
        """Add the span's products to the rows of floats at `start`, and store them at `target`."""
        if not self._layout.has_integer_scales:
            self._add_high_sums()
        products = self._in_floats()
        for number, (row, of_row) in enumerate(zip(self._rows, products, strict=True)):
            for index, product in enumerate(of_row):
                offset = 4 * self._lanes * index
                earlier = (start + start_stride * number + offset).load(F32, self._lanes)
                total = product.fma(row.scale(), earlier)
                (target + 4 * self._e.isa.panel_width * number + offset).store(total)

    def _in_floats(self) -> list[list[Value]]:
        """Return the sums with a K-quant's factors and minimums applied."""
        if not self._layout.has_integer_scales:
            return [[total.get() for total in sums] for sums in self._sums]
        factors = [column.scale_factor() for column in self._columns]
        products = [
            [
                total.get().convert("sitofp", F32) * factor
                for total, factor in zip(sums, factors, strict=True)
            ]
            for sums in self._sums
        ]
        return self._less_minimums(products) if self._layout.has_minimum else products

    def _less_minimums(self, products: list[list[Value]]) -> list[list[Value]]:
        pairs = range(self._layout.groups_per_span // 2)
        minimums = [[column.minimum_pair(pair) for column in self._columns] for pair in pairs]
        factors = [column.minimum_factor() for column in self._columns]
        results = []
        for row, of_row in zip(self._rows, products, strict=True):
            offsets = [self._e.constant(vector(I32, self._lanes), 0)] * len(self._columns)
            for pair in pairs:
                group_sums = row.negated_sum_pair(pair).splat(self._lanes)
                offsets = add_pair_products(offsets, minimums[pair], group_sums)
            terms = zip(offsets, factors, of_row, strict=True)
            results.append(
                [offset.convert("sitofp", F32).fma(factor, rest) for offset, factor, rest in terms]
            )
        return results
