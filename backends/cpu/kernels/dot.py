"""Exact integer dot products of one row of activations with a column of weights in each lane.

Inputs go four at a time: a word of weight bytes meets one word of 8-bit activations, or two words
of 16-bit ones. Every instruction set gives the same integers.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import I8, I16, I32, Value, vector

LARGEST_BYTE = 127
# The high byte must still fit once the low one is signed.
LARGEST_SHORT = 256 * LARGEST_BYTE
LARGEST_SUM = 2**31 - 1


def takes_signed_bytes(isa: Isa, activation_bits: int) -> bool:
    """Return whether 8-bit weights are signed. Narrower ones are always unsigned."""
    return isa.dot == "sdot" or (activation_bits == 8 and isa.dot != "vnni")


def look_up(table: Sequence[int], quad: Value) -> Value:
    """Replace each byte, a number below 16, by that entry of the table."""
    e = quad.e
    count = 2 * quad.lanes
    indices = quad.view(vector(I8, count))
    if e.isa.dot == "portable" or count != 4 * e.isa.lanes:
        result = indices.match(table[0])
        for index, entry in enumerate(table[1:], 1):
            result = indices.match(entry).where(indices.compare("==", index), result)
    else:
        padded = [*table] + [0] * (16 - len(table))
        entries = Value(e, ir.Constant(indices.type, padded * (count // 16)))
        result = e.call(_TABLE_LOOKUPS[count], indices.type, entries, indices)
    return result.view(quad.type)


class ByteDots:
    """Sums the products of 8-bit activations with weights of at most 6 bits, or of 8."""

    def __init__(self, starts: list[Value], weight_bits: int) -> None:
        self._sums = starts
        self._are_wide = weight_bits == 8
        # Without VNNI, a few products are first added in 16 bits, for as long as those must hold.
        self._narrow_sums: list[Value] = []
        self._narrow_terms = 0
        self._most_narrow_terms = 2**15 // (2 * LARGEST_BYTE * (2**weight_bits - 1))

    def add(self, columns: list[Value], activations: Value) -> None:
        e = activations.e
        weights = [_bytes(column) for column in columns]
        right = _bytes(activations)
        if e.isa.dot == "pmadd" and self._are_wide:
            # Two products of unsigned bytes would saturate, so the activations take the signs.
            pairs = [_pmaddubs(_signed_as(left, left), _signed_as(right, left)) for left in weights]
            self._sums = _added(self._sums, [_pmaddwd(pair, pair.match(1)) for pair in pairs])
        elif e.isa.dot == "pmadd":
            pairs = [_pmaddubs(left, right) for left in weights]
            self._narrow_sums = _added(self._narrow_sums, pairs) if self._narrow_terms else pairs
            self._narrow_terms += 1
            if self._narrow_terms == self._most_narrow_terms:
                self.totals()
        elif e.isa.dot == "portable":
            products = [left.convert("sext", I16) * right.convert("sext", I16) for left in weights]
            quads = [
                _add_neighbours(_add_neighbours(product).convert("sext", I32))
                for product in products
            ]
            self._sums = _added(self._sums, quads)
        else:
            self.add_each(weights, [right] * len(weights))

    def add_each(self, lefts: list[Value], rights: list[Value]) -> None:
        """Add other products for each vector of columns. It needs an instruction for them."""
        isa = lefts[0].e.isa
        name = _SDOT if isa.dot == "sdot" else f"llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}"
        operands = zip(self._sums, lefts, rights, strict=True)
        self._sums = [
            _accumulated(name, [total], [left], right)[0] for total, left, right in operands
        ]

    def totals(self) -> list[Value]:
        if self._narrow_terms:
            wide = [_pmaddwd(narrow, narrow.match(1)) for narrow in self._narrow_sums]
            self._sums = [total + term for total, term in zip(self._sums, wide, strict=True)]
            self._narrow_terms = 0
        return self._sums


class ShortDots:
    """Sums the products of 16-bit activations with weights of one byte.

    Arm multiplies their high bytes and then their low ones. The others multiply the two even inputs
    and then the two odd ones.
    """

    def __init__(self, starts: list[Value]) -> None:
        self._sums = starts
        self._high_sums = [start.match(0) for start in starts]

    @staticmethod
    def arrange(integers: Value) -> Value:
        """Put activations in the order in which `add` takes their words."""
        count = integers.lanes
        quads = range(0, integers.lanes, 4)
        if integers.e.isa.dot != "sdot":
            order = [at + index for at in quads for index in (0, 2, 1, 3)]
            return integers.convert("trunc", I16).pick(order)
        high = ((integers + 128) >> 8).convert("trunc", I8)
        low = integers.convert("trunc", I8)
        order = [at + half + index for at in quads for half in (0, count) for index in range(4)]
        return high.pick(order, low)

    @staticmethod
    def operand(quad: Value, word: int) -> Value:
        """Return the part of a quad of unsigned weights that meets the first or the second word."""
        if quad.e.isa.dot == "sdot":
            return quad
        return quad >> 8 if word else quad & 0xFF

    @staticmethod
    def signed_operand(quad: Value, word: int) -> Value:
        if quad.e.isa.dot == "sdot":
            return quad
        return (quad if word else quad << 8).shifted_with_sign(8)

    def add(self, columns: list[Value], activations: Value, word: int) -> None:
        if activations.e.isa.dot != "sdot":
            self._sums = add_pair_products(self._sums, columns, activations)
            return
        weights = [_bytes(column) for column in columns]
        if word == 0:
            self._high_sums = _accumulated(_SDOT, self._high_sums, weights, _bytes(activations))
        else:
            self._sums = _accumulated(_SDOT, self._sums, weights, _bytes(activations))

    def totals(self) -> list[Value]:
        return [low + (high << 8) for low, high in zip(self._sums, self._high_sums, strict=True)]


class PairDots:
    """Sums the products of 16-bit activations with 16-bit weights."""

    def __init__(self, starts: list[Value]) -> None:
        self._sums = starts

    def add(self, columns: list[Value], activations: Value, word: int) -> None:
        self._sums = add_pair_products(self._sums, columns, activations)

    def totals(self) -> list[Value]:
        return self._sums


def add_pair_products(sums: list[Value], columns: list[Value], pairs: Value) -> list[Value]:
    """Add the products of the two 16-bit numbers in each lane of a column with those of `pairs`."""
    isa = pairs.e.isa
    lefts = [_shorts(column) for column in columns]
    right = _shorts(pairs)
    if isa.dot == "vnni":
        # LLVM splits the plain form in two on Intel. This one saturates where the others wrap, so
        # callers must bound their sums.
        return _accumulated(f"llvm.x86.avx512.vpdpwssds.{32 * isa.lanes}", sums, lefts, right)
    if isa.dot == "pmadd":
        return _added(sums, [_pmaddwd(left, right) for left in lefts])
    # In this form, each half is one widening multiply-add on Arm.
    for half in range(2):
        lanes = range(half, right.lanes, 2)
        factors = right.pick(lanes).convert("sext", I32)
        products = [left.pick(lanes).convert("sext", I32) * factors for left in lefts]
        sums = [(total + term).pinned() for total, term in zip(sums, products, strict=True)]
    return sums


_SDOT = "llvm.aarch64.neon.sdot.v4i32.v16i8"
_TABLE_LOOKUPS = {
    16: "llvm.aarch64.neon.tbl1.v16i8",
    32: "llvm.x86.avx2.pshuf.b",
    64: "llvm.x86.avx512.pshuf.b.512",
}


def _bytes(value: Value) -> Value:
    return value.view(vector(I8, 4 * value.e.isa.lanes))


def _shorts(value: Value) -> Value:
    return value.view(vector(I16, 2 * value.e.isa.lanes))


def _added(sums: list[Value], terms: list[Value]) -> list[Value]:
    terms = [term.pinned() for term in terms]
    return [(total + term).pinned() for total, term in zip(sums, terms, strict=True)]


def _accumulated(name: str, sums: list[Value], columns: list[Value], right: Value) -> list[Value]:
    pairs = zip(sums, columns, strict=True)
    return [right.e.call(name, total.type, total, left, right).pinned() for total, left in pairs]


def _signed_as(values: Value, signs: Value) -> Value:
    """Negate the values where `signs` is negative. Where it is zero, any result will do."""
    if values.lanes == 32:
        return values.e.call("llvm.x86.avx2.psign.b", values.type, values, signs)
    return (values.match(0) - values).where(signs.compare("<", 0), values)


def _pmaddubs(left: Value, right: Value) -> Value:
    name = "avx512.pmaddubs.w.512" if left.lanes == 64 else "avx2.pmadd.ub.sw"
    return left.e.call(f"llvm.x86.{name}", vector(I16, left.lanes // 2), left, right)


def _pmaddwd(left: Value, right: Value) -> Value:
    name = "avx512.pmaddw.d.512" if left.lanes == 32 else "avx2.pmadd.wd"
    return left.e.call(f"llvm.x86.{name}", vector(I32, left.lanes // 2), left, right)


def _add_neighbours(value: Value) -> Value:
    """Add each even lane to the odd one after it."""
    return value.pick(range(0, value.lanes, 2)) + value.pick(range(1, value.lanes, 2))
