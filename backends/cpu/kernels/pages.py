"""A page is one KV head's part of a block of the cache: 16 positions, in 16-bit or 8-bit integers.

It holds the keys as [word][position], then the values as [word][dimension], then a scale for each
key, and one for each value. A word of keys has neighbouring dimensions, and a word of values has
neighbouring positions, so both products of attention are integer dot products within a lane.

In latent attention a page has only the keys and their scales. `values_of_latent` lays the values
out when they are needed.

A page only ever holds finite numbers. So attention can run over whole pages, with a weight of zero
on stale positions.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from backends.cpu.kernels.dot import (
    LARGEST_BYTE,
    LARGEST_SHORT,
    LARGEST_SUM,
    ShortDots,
    add_pair_products,
)
from backends.cpu.kernels.rounding import to_bounded_shorts, to_integers
from backends.cpu.kernels.vector import I8, I16, I32, I64, Int, Pointer, Value, Variable, vector
from scheduler.config import BLOCK_SIZE

# Values and the weights that mix them share the 31 bits of a sum. This split errs the least.
_LARGEST_SHORT_VALUE = 2**14 - 1
# Far more than any model's keys and values, and far too little for a product to overflow.
_LARGEST_CACHED = 2.0**40


def _finite(values: Value) -> Value:
    """Clamp the values. Even NaN becomes finite, or it would harm the block's next sequence."""
    return values.at_least(-_LARGEST_CACHED).at_most(_LARGEST_CACHED)


def _mixed_together(size: int) -> int:
    """Return the size of the Hadamard transform: the largest power of two that divides a head's."""
    return size & -size


def _rotated(values: Value) -> Value:
    """Flip fixed signs, then apply a Hadamard transform that is not normalised.

    That spreads a large channel over all, and leaves products of keys and queries as they were.
    """
    e = values.e
    lanes = range(values.lanes)
    fixed_signs = [-1 if zlib.crc32(b"%d" % lane**3) & 2 else 1 for lane in lanes]
    values = values * e.listed(fixed_signs)
    for power in range(_mixed_together(values.lanes).bit_length() - 1):
        signs = e.listed([-1 if lane & (1 << power) else 1 for lane in lanes])
        values = values * signs + values.pick([lane ^ (1 << power) for lane in lanes])
    return values


def _zip_order(first: int, second: int, count: int) -> list[int]:
    return [start + lane for lane in range(count) for start in (first, second)]


def _zipped(vectors: list[Value]) -> list[Value]:
    """Interleave the lanes of the first half of the vectors with those of the second half."""
    half = len(vectors) // 2
    lanes = vectors[0].lanes
    return [
        left.pick(_zip_order(start, lanes + start, lanes // 2), right)
        for left, right in zip(vectors[:half], vectors[half:], strict=True)
        for start in (0, lanes // 2)
    ]


class PageFormat:
    """Emits the code that writes pages, and that multiplies them by 16-bit numbers."""

    def __init__(self, head_dim: int, bits: int, latent_dim: int = 0) -> None:
        self.head_dim = head_dim
        self._latent_dim = latent_dim
        self._bits = bits
        self._integer = I8 if bits == 8 else I16
        # How many numbers a word holds.
        self.per_word = 32 // bits
        self.values_at = BLOCK_SIZE * head_dim * bits // 8
        if latent_dim:
            self.key_scales_at = self.values_at
            self.value_scales_at = self.key_scales_at
            self.largest_value = LARGEST_SHORT
        else:
            self.key_scales_at = 2 * self.values_at
            self.value_scales_at = self.key_scales_at + 4 * BLOCK_SIZE
            self.largest_value = LARGEST_BYTE if bits == 8 else _LARGEST_SHORT_VALUE
        self.page_bytes = self.value_scales_at + 4 * BLOCK_SIZE

    def round_query(self, query: Value) -> tuple[Value, Value]:
        """Return a query's integers and their scale. No product with a key can overflow."""
        if self._bits == 16:
            return to_bounded_shorts(query)
        # In 8 bits, a query would add as much error as the keys have.
        largest = min(LARGEST_SHORT, LARGEST_SUM // (LARGEST_BYTE * self.head_dim))
        integers, scale = to_integers(_rotated(query), largest)
        return integers, scale / _mixed_together(self.head_dim)

    def _round_key(self, key: Value) -> tuple[Value, Value]:
        if self._bits == 16:
            return to_bounded_shorts(key)
        return to_integers(_rotated(key), LARGEST_BYTE)

    def write(self, key: Value, value: Value, page: Pointer, position: Int) -> None:
        """Store one position's key and value."""
        integers, scale = self._round_key(_finite(key))
        word_type = vector(I32, self.head_dim // self.per_word)
        words = integers.convert("trunc", self._integer).view(word_type)
        for word in range(words.lanes):
            (page + position * 4 + 4 * BLOCK_SIZE * word).store(words.lane(word))
        (page + self.key_scales_at + position * 4).store(scale)
        if self._latent_dim:
            return

        integers, scale = to_integers(_finite(value), self.largest_value)
        numbers = integers.convert("trunc", self._integer)
        word_row = page + self.values_at + position / self.per_word * (4 * self.head_dim)
        first = word_row + (position & (self.per_word - 1)) * (self._bits // 8)
        # Number by number, because another thread may be writing the next position.
        for dimension in range(self.head_dim):
            (first + 4 * dimension).store(numbers.lane(dimension))
        (page + self.value_scales_at + position * 4).store(scale)

    def values_of_latent(self, page: Pointer, target: Pointer) -> None:
        """Write the latent part of a page's keys in the layout of values."""
        word_row = 4 * BLOCK_SIZE
        latent = page + (self.head_dim - self._latent_dim) // 2 * word_row
        # Sixteen dimensions at a time: eight words of each position become eight pairs of those.
        with page.e.loop(0, self._latent_dim, 16) as first:
            source = latent + first * (word_row // 2)
            vectors = [(source + word * word_row).load(I32, BLOCK_SIZE) for word in range(8)]
            for _ in range(3):
                vectors = _zipped(vectors)
            for pair, words in enumerate(vectors):
                by_dimension = words.view(vector(I16, 32)).pick(_zip_order(0, 16, 16))
                (target + pair * 4 * self._latent_dim + first * 4).store(by_dimension)

    def arrange(self, integers: Value) -> Value:
        """Return the integers of a query or of weights as `add_products` reads them."""
        return ShortDots.arrange(integers) if self._bits == 8 else integers.convert("trunc", I16)

    def add_products(
        self,
        columns: Sequence[Pointer],
        rows: Sequence[Pointer],
        sums: Sequence[Sequence[Variable]],
    ) -> None:
        """Add the products of the word in each lane of a column with a row's next numbers."""
        lanes = columns[0].e.isa.lanes
        words = [column.load(I16, 2 * lanes) for column in columns]
        for row, totals in zip(rows, sums, strict=True):
            results = self._with_products([total.get() for total in totals], words, row)
            for total, result in zip(totals, results, strict=True):
                total.set(result)

    def _with_products(self, sums: list[Value], words: list[Value], row: Pointer) -> list[Value]:
        lanes = row.e.isa.lanes
        if self._bits == 16:
            return add_pair_products(sums, words, row.load(I32).splat(lanes))
        dots = ShortDots(sums)
        for half in range(2):
            operands = [ShortDots.signed_operand(word, half) for word in words]
            dots.add(operands, (row + 4 * half).load(I32).splat(lanes), half)
        return dots.totals()


@dataclass(frozen=True)
class PageTable:
    """Finds the pages of one head in one sequence."""

    # That head's page in the first block.
    cache: Pointer
    blocks: Pointer
    block_stride: Int
    end_page: Int

    def page(self, index: Int) -> Pointer:
        """Return a page's address. Past the end, it is the last page again."""
        block = (self.blocks + index.at_most(self.end_page - 1) * 4).load(I32)
        return self.cache + block.convert("sext", I64) * self.block_stride
