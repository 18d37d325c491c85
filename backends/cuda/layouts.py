"""How quantised weights lie on a GPU: as planes of aligned words, one for each kind of field.

A plane is [K tile, row, words], where a K tile is 64 inputs. So a tile is one run of memory.
Within a row, the pairs of codes that one thread multiplies are neighbours: pairs 0, 4, 8 and so on,
then 1, 5, 9. A weight is `scale * (code - zero) + offset`, where a `table` may stand between.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from backends.weights.formats import KERNEL_FORMATS, StoredFormat
from scheduler.arithmetic import ceil_div

ScaleType = Literal["byte", "two bytes", "half", "bfloat", "two halves", "float"]

TILE_K = 64
_TABLE_ZERO = 128
# The K formats have a second level of scales, in a word for this many K tiles.
K_TILES_IN_A_BLOCK = 4
_SCALE_BITS = {"byte": 8, "two bytes": 16, "half": 16, "bfloat": 16, "two halves": 32, "float": 32}


@dataclass(frozen=True)
class Layout:
    """The planes of one quantised format. Kernels take it as a constant."""

    low_bits: int
    high_bits: int
    # What a group of inputs has. Of two, the second is its offset. With a bfloat, codes are E2M1.
    # With a float, they are a mantissa and a shift.
    scales: ScaleType
    group: int = 32
    zero: float = 0
    # For the low bits. A high bit is then a sign.
    table: tuple[int, ...] = ()
    # A constant factor on all scales.
    unit: float = 1.0

    @property
    def scale_bits(self) -> int:
        return _SCALE_BITS[self.scales]

    @property
    def has_blocks(self) -> bool:
        """Whether the groups' scales have a second level, as in the K-quants."""
        return "byte" in self.scales

    @property
    def low_words(self) -> int:
        return TILE_K * self.low_bits // 32

    @property
    def scale_words(self) -> int:
        return TILE_K // self.group * self.scale_bits // 32

    @property
    def code_words(self) -> int:
        return TILE_K * (self.low_bits + self.high_bits) // 32

    @property
    def k_tile_words(self) -> int:
        return self.code_words + self.scale_words

    @property
    def low_table(self) -> int:
        """The table's first eight entries as the bytes of one integer, or 0 without a table."""
        return _as_word(self.table[:8]) if self.table else 0

    @property
    def high_table(self) -> int:
        return _as_word(self.table[8:])

    def row_words(self, width: int) -> int:
        """Return the 32-bit words that a row of `width` weights takes in all planes."""
        k_tiles = ceil_div(width, TILE_K)
        block_words = k_tiles // K_TILES_IN_A_BLOCK if self.has_blocks else 0
        return k_tiles * self.k_tile_words + block_words


def _as_word(entries: tuple[int, ...]) -> int:
    padded = (*entries, *[0] * (8 - len(entries)))
    return int.from_bytes(bytes(entry + _TABLE_ZERO for entry in padded), "little", signed=True)


def _layout_of(stored: StoredFormat) -> Layout:
    low_bits = stored.code_bits[0]
    high_bits = sum(stored.code_bits[1:])
    if stored.scale_type == "e8m0":
        return Layout(low_bits, high_bits, "bfloat")
    if stored.has_float_codes:
        return Layout(low_bits, high_bits, "float")
    if stored.has_minimum:
        scales: ScaleType = "two bytes" if stored.group_scales else "two halves"
        return Layout(low_bits, high_bits, scales, stored.group_values)
    if not stored.group_scales:
        return Layout(low_bits, high_bits, "half", zero=stored.zero_point, table=stored.table)
    # A k_tile's scales must fill a word, so a group of 32 has its byte twice.
    group = min(stored.group_values, TILE_K // 4)
    zero = _TABLE_ZERO if stored.table else stored.zero_point
    table = stored.table[: 1 << low_bits]
    return Layout(low_bits, high_bits, "byte", group, zero, table, stored.scale_unit)


LAYOUTS = {
    name: _layout_of(stored) for name, stored in KERNEL_FORMATS.items() if stored.is_quantised
}
