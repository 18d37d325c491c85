"""Winograd's inner product, which trades half of the multiplications for additions.

For two inputs with activations `a`, `b` and weights `v`, `w`:

    a*v + b*w = (a + w) * (b + v) - a*b - v*w

The second term belongs to a row, and the third to a column, so many products share them. This pays
on AMD's processors, which add on pipes that cannot multiply, where there are several tiles of rows.
The integers are those of the plain form.
"""

from __future__ import annotations

from backends.cpu.kernels.dot import LARGEST_BYTE, ByteDots
from backends.cpu.kernels.formats import WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import I8, I32, Value, vector

# With wider weights, too little of a byte would be left for the activations.
_MOST_WEIGHT_BITS = 5


def largest_activation(layout: WeightFormat) -> int:
    """Return the most steps of an 8-bit activation. On all processors, it leaves a weight room."""
    if layout.value_bits > _MOST_WEIGHT_BITS:
        return LARGEST_BYTE
    return (256 - (1 << layout.value_bits)) // 2


def paired_quads(layout: WeightFormat, isa: Isa) -> int:
    """Return how many of a group's quads go in pairs. About three in four keep all pipes busy."""
    if not isa.has_adding_pipes or layout.value_bits > _MOST_WEIGHT_BITS:
        return 0
    quads = layout.group_values // 4
    return 2 * round(quads * 3 / 8)


def _biases(layout: WeightFormat) -> tuple[int, int]:
    """Return what makes the first sum of a pair an unsigned byte, and the second a signed one."""
    largest = largest_activation(layout)
    return largest, largest - 128


def bias_activations(layout: WeightFormat, group: Value) -> tuple[Value, Value]:
    """Return a group's integers as `add_pair` takes them, and what their row adds to the result."""
    paired = range(4 * paired_quads(layout, group.e.isa))
    firsts = [lane for lane in paired if lane // 4 % 2 == 0]
    seconds = [lane + 4 for lane in firsts]
    first_bias, second_bias = _biases(layout)
    biases = dict.fromkeys(firsts, first_bias) | dict.fromkeys(seconds, second_bias)
    biased = group + group.e.integers([biases.get(lane, 0) for lane in range(group.lanes)])
    products = (biased.pick(firsts) * biased.pick(seconds)).total()
    # The columns' term has the biases' own products too.
    return biased, products * -1 + len(firsts) * first_bias * second_bias


def add_pair(dots: ByteDots, weights: list[list[Value]], first: Value, second: Value) -> None:
    """Add the products for two quads. `weights` has each quad's vectors of columns."""
    lefts = [_byte_sums(first, quad) for quad in weights[1]]
    rights = [_byte_sums(second, quad) for quad in weights[0]]
    dots.add_each(lefts, rights)


def column_term(layout: WeightFormat, quads: list[Value]) -> Value:
    """Return what a vector of columns adds to the result, given a group's paired quads."""
    e = quads[0].e
    first, second = (e.constant(vector(I8, 4 * e.isa.lanes), bias) for bias in _biases(layout))
    zero = e.constant(vector(I32, e.isa.lanes), 0)
    dots = ByteDots([zero], layout.value_bits)
    for index in range(0, len(quads), 2):
        add_pair(dots, [[quads[index]], [quads[index + 1]]], first, second)
    return zero - dots.totals()[0]


def _byte_sums(left: Value, right: Value) -> Value:
    kind = vector(I8, 4 * left.e.isa.lanes)
    return left.view(kind) + right.view(kind)
