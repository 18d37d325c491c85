"""The exact integer dot product of four weight bytes with four activation bytes in each lane."""

from __future__ import annotations

from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import I8, I16, I32, Value, vector


def takes_signed_bytes(isa: Isa) -> bool:
    """Whether 8-bit weights are stored signed. Narrower ones are always unsigned."""
    return isa.dot != "vnni"


class DotProduct:
    """Adds up products in 32-bit lanes. Every form gives the same integers."""

    def __init__(self, start: Value, weight_bits: int) -> None:
        self._sum = start
        self._bits = weight_bits
        self._narrow_sum: Value | None = None
        self._narrow_terms = 0

    def add(self, weights: Value, activations: Value) -> None:
        e, lanes = weights.e, weights.lanes
        left, right = (value.view(vector(I8, 4 * lanes)) for value in (weights, activations))
        match e.isa.dot:
            case "vnni":
                name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
                self._sum = e.call(name, self._sum.type, self._sum, left, right)
            case "sdot":
                name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
                self._sum = e.call(name, self._sum.type, self._sum, left, right)
            case "maddubs":
                self._add_in_16_bits(left, right)
            case "portable":
                products = left.convert("sext", I16) * right.convert("sext", I16)
                pairs = _add_neighbours(products)
                self._sum = self._sum + _add_neighbours(pairs.convert("sext", I32))

    def total(self) -> Value:
        if (narrow := self._narrow_sum) is not None:
            name = "avx512.pmaddw.d.512" if narrow.lanes == 32 else "avx2.pmadd.wd"
            wide = narrow.e.call(f"llvm.x86.{name}", self._sum.type, narrow, narrow.match(1))
            self._sum, self._narrow_sum, self._narrow_terms = self._sum + wide, None, 0
        return self._sum

    def _add_in_16_bits(self, weights: Value, activations: Value) -> None:
        e, wide = weights.e, weights.lanes == 64
        if self._bits == 8:
            # pmaddubsw takes unsigned weights, so their signs move to the activations.
            negative = weights.compare("<", 0)
            if wide:
                activations = (activations.match(0) - activations).where(negative, activations)
            else:
                activations = e.call("llvm.x86.avx2.psign.b", weights.type, activations, weights)
            weights = (weights.match(0) - weights).where(negative, weights)
        name = "avx512.pmaddubs.w.512" if wide else "avx2.pmadd.ub.sw"
        pairs = e.call(f"llvm.x86.{name}", vector(I16, weights.lanes // 2), weights, activations)
        self._narrow_sum = pairs if self._narrow_sum is None else self._narrow_sum + pairs
        self._narrow_terms += 1
        largest_term = 2 * 127 * min(2**self._bits - 1, 128)
        if (self._narrow_terms + 1) * largest_term >= 2**15:
            self.total()


class WeightSum:
    """Adds up each lane's weights, less their zero point."""

    def __init__(self, start: Value, weight_bits: int) -> None:
        self._ones, self._bits = start.match(0x01010101), weight_bits
        self._dot, self._bytes = DotProduct(start, weight_bits), start.match(0)
        self._terms = 0

    def add(self, weights: Value) -> None:
        if self._bits == 8:
            return self._dot.add(weights, self._ones)
        # Narrow weights add up in their own bytes for as long as they cannot reach the sign bit.
        self._bytes, self._terms = self._bytes + weights, self._terms + 1
        if (self._terms + 1) << self._bits > 128:
            self.total()

    def total(self) -> Value:
        if self._terms:
            self._dot.add(self._bytes, self._ones)
            self._bytes, self._terms = self._bytes.match(0), 0
        return self._dot.total()


def _add_neighbours(value: Value) -> Value:
    return value.pick(range(0, value.lanes, 2)) + value.pick(range(1, value.lanes, 2))
