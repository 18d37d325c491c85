"""A span of 256 activations as bytes with one scale: how it is written, and how it is read.

A few activations are often so large that eight bits would leave little of the others. So the quads
with the largest ones, the outliers, have no say in the scale. Each of their integers is split into
a low byte, which stays in its place, and a high byte that counts `2 ** HIGH_SHIFT` times.

A span has the low bytes, the scale, and a record for each outlier. Then each group of inputs that
share a scale of the weights has an offset, from which its dot products start and which takes a zero
point back out. Last come the groups' sums, for weights that have minimums.
"""

from __future__ import annotations

from backends.cpu.kernels import winograd
from backends.cpu.kernels.dot import LARGEST_BYTE
from backends.cpu.kernels.formats import BLOCK_QUADS, QUANT_BLOCK, SPAN_VALUES, WeightFormat
from backends.cpu.kernels.rounding import SMALLEST_STEP, rounded
from backends.cpu.kernels.vector import F32, I8, I16, I32, I64, Int, Pointer, Value, Variable

HIGH_SHIFT = 7
_LARGEST_OUTLIER = LARGEST_BYTE << HIGH_SHIFT
_QUADS = SPAN_VALUES // 4

_SCALE_AT = SPAN_VALUES
_OUTLIERS_AT = _SCALE_AT + 4
# An outlier's record has its four high bytes, their offset, and the number of its quad.
_OFFSET_AT, _QUAD_AT, _OUTLIER_BYTES = 4, 8, 12

# Where a sum would not fit 16 bits, the step grows. So many tries suffice for any finite values.
_STEP_GROWTH = 1.125
_MOST_TRIES = 64
_LARGEST_NARROW_SUM = 2**15 - 1


def outlier_count(layout: WeightFormat) -> int:
    """Return how many quads of a span are outliers. Each takes about 3% of a prompt's time."""
    # With four, the mean error of SmolLM2-1.7B Q4_K_M is an eighth higher.
    return 5 if layout.has_integer_scales else 8


def _offsets_at(layout: WeightFormat) -> int:
    return _OUTLIERS_AT + outlier_count(layout) * _OUTLIER_BYTES


def _sums_at(layout: WeightFormat) -> int:
    return _offsets_at(layout) + 4 * layout.groups_per_span


def _sum_bytes(layout: WeightFormat) -> int:
    """Return the size of a group's sum. Integer minimums meet sums of 16 bits, two at a time."""
    if not layout.has_minimum:
        return 0
    return 2 if layout.has_integer_scales else 4


def span_bytes(layout: WeightFormat) -> int:
    return _sums_at(layout) + layout.groups_per_span * _sum_bytes(layout)


class Outlier:
    """Emits the loads of one outlier's record."""

    def __init__(self, address: Pointer) -> None:
        self._address = address

    def high_bytes(self) -> Value:
        return self._address.load(I32)

    def offset(self) -> Value:
        return (self._address + _OFFSET_AT).load(I32)

    def quad(self) -> Int:
        return (self._address + _QUAD_AT).load(I8).convert("zext", I64)


class ActivationSpan:
    """Emits a span's loads and stores."""

    def __init__(self, layout: WeightFormat, address: Pointer) -> None:
        self._layout = layout
        self._address = address

    def _offset_field(self, group: Int) -> Pointer:
        return self._address + _offsets_at(self._layout) + group * 4

    def _sum_field(self, group: Int | int) -> Pointer:
        return self._address + _sums_at(self._layout) + group * _sum_bytes(self._layout)

    def quad(self, index: Int) -> Value:
        return (self._address + index * 4).load(I32)

    def scale(self) -> Value:
        return (self._address + _SCALE_AT).load(F32)

    def outlier(self, number: Int) -> Outlier:
        return Outlier(self._address + _OUTLIERS_AT + number * _OUTLIER_BYTES)

    def offset(self, group: Int) -> Value:
        return self._offset_field(group).load(I32)

    def negated_sum(self, group: Int) -> Value:
        """Load what a group's float minimum meets."""
        return self._sum_field(group).load(F32)

    def negated_sum_pair(self, pair: int) -> Value:
        """Load what two groups' integer minimums meet."""
        return self._sum_field(2 * pair).load(I32)

    def bias(self, blocks: Int) -> None:
        """Turn the written span into the form for Winograd's inner product."""
        size = self._layout.group_values
        with blocks.e.loop(0, blocks * self._layout.scales_per_block) as group:
            low = self._address + group * size
            integers = low.load(I8, size).convert("sext", I32)
            biased, row_term = winograd.bias_activations(self._layout, integers)
            low.store(biased.convert("trunc", I8))
            self._offset_field(group).store(self.offset(group) + row_term)

    def write(self, source: Pointer, blocks: Int) -> None:
        """Round up to eight blocks of floats into this span."""
        e = source.e
        peaks = e.stack(4 * _QUADS)
        # For each quad, 0 if it is an outlier and 1 if not.
        marks = e.stack(4 * _QUADS)
        highs = e.stack(SPAN_VALUES)
        # Zero, or NaN once a value is not finite.
        check = Variable(e.floats(0.0, QUANT_BLOCK))
        peaks.store(e.floats(0.0, _QUADS))
        with e.loop(0, blocks) as block:
            values = (source + block * (4 * QUANT_BLOCK)).load(F32, QUANT_BLOCK)
            check.set(check.get() + values * 0.0)
            (peaks + block * (4 * BLOCK_QUADS)).store(_quad_peaks(values))
        outliers, least_step = self._choose_outliers(peaks.load(F32, _QUADS), marks)

        step = Variable(least_step)
        with e.breakable() as leave_if, e.loop(0, _MOST_TRIES):
            leave_if(self._write_blocks(source, blocks, step.get(), marks, highs))
            step.set(step.get() * _STEP_GROWTH)
        (self._address + _SCALE_AT).store(step.get() + check.get().total())
        for number, quad in enumerate(outliers):
            self._write_outlier(number, quad, highs)

    def _choose_outliers(self, peaks: Value, marks: Pointer) -> tuple[list[Value], Value]:
        """Mark the outliers among the quads' peaks. Return their numbers, and the least step."""
        e = peaks.e
        # The low bits of a peak make way for its number, so the largest says where it is. Of equal
        # peaks the first wins, so that none is chosen past the last block.
        reversed_numbers = e.lane_numbers(_QUADS) ^ (_QUADS - 1)
        keys = (peaks.convert("bitcast", I32) & -_QUADS) | reversed_numbers
        outliers = []
        for _ in range(outlier_count(self._layout)):
            largest = keys.largest()
            outliers.append((largest & (_QUADS - 1)) ^ (_QUADS - 1))
            keys = keys.where(keys.compare("!=", largest), -1)
        is_ordinary = keys.compare(">=", 0)
        marks.store(is_ordinary.convert("zext", I32))
        step = peaks.where(is_ordinary, 0.0).largest() / winograd.largest_activation(self._layout)
        return outliers, step.at_least(peaks.largest() / _LARGEST_OUTLIER).at_least(SMALLEST_STEP)

    def _write_blocks(
        self, source: Pointer, blocks: Int, step: Value, marks: Pointer, highs: Pointer
    ) -> Value:
        """Write the bytes and the offsets. Return whether all narrow sums fit 16 bits."""
        e = source.e
        layout = self._layout
        largest_sum = Variable(e.constant(I32, 0))
        with e.loop(0, blocks) as block:
            values = (source + block * (4 * QUANT_BLOCK)).load(F32, QUANT_BLOCK)
            integers = rounded(values, step, _LARGEST_OUTLIER)
            of_quads = (marks + block * (4 * BLOCK_QUADS)).load(I32, BLOCK_QUADS)
            is_outlier = of_quads.pick([lane // 4 for lane in range(QUANT_BLOCK)]).compare("==", 0)
            nearest_high = (integers + (1 << HIGH_SHIFT - 1)).shifted_with_sign(HIGH_SHIFT)
            high = nearest_high.where(is_outlier, 0)
            low = integers - (high << HIGH_SHIFT)
            (self._address + block * QUANT_BLOCK).store(low.convert("trunc", I8))
            (highs + block * QUANT_BLOCK).store(high.convert("trunc", I8))
            for part in range(layout.scales_per_block):
                lanes = range(part * layout.group_values, (part + 1) * layout.group_values)
                group = block * layout.scales_per_block + part
                for size in self._write_offset(group, integers.pick(lanes), low.pick(lanes)):
                    largest_sum.set(size.at_least(largest_sum.get()))
        return largest_sum.get().compare("<=", _LARGEST_NARROW_SUM)

    def _write_offset(self, group: Int, integers: Value, low: Value) -> list[Value]:
        """Write a group's offset and sum. Return the most that each narrow sum can be."""
        layout = self._layout
        self._offset_field(group).store(low.total() * -layout.stored_zero_point(low.e.isa))
        bounds = [_largest_dot(layout, low)] if layout.has_narrow_dots else []
        negated_sum = integers.total() * -1
        if layout.has_minimum and layout.has_integer_scales:
            self._sum_field(group).store(negated_sum.convert("trunc", I16))
            bounds.append(negated_sum.at_least(negated_sum * -1))
        elif layout.has_minimum:
            self._sum_field(group).store(negated_sum.convert("sitofp", F32))
        return bounds

    def _write_outlier(self, number: int, quad: Value, highs: Pointer) -> None:
        isa = quad.e.isa
        record = self._address + _OUTLIERS_AT + number * _OUTLIER_BYTES
        high = (highs + quad.convert("zext", I64) * 4).load(I8, 4)
        record.store(high)
        offset = high.convert("sext", I32).total() * -self._layout.stored_zero_point(isa)
        (record + _OFFSET_AT).store(offset)
        (record + _QUAD_AT).store(quad)


def _quad_peaks(values: Value) -> Value:
    """Return the largest magnitude in each quad of a block. NaN counts as zero."""
    magnitudes = values.apply("fabs").at_least(0.0)
    first, *others = (magnitudes.pick(range(start, QUANT_BLOCK, 4)) for start in range(4))
    for other in others:
        first = first.at_least(other)
    return first


def _largest_dot(layout: WeightFormat, low: Value) -> Value:
    """Return the largest magnitude that a group's dot product with any weights can have."""
    positive = low.at_least(0).total()
    negative = positive - low.total()
    lowest, highest = layout.weight_range
    upward = positive * highest - negative * lowest
    downward = negative * highest - positive * lowest
    return upward.at_least(downward)
