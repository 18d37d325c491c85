"""How quantised weights lie on a GPU: as planes of aligned words, one for each kind of field.

A plane is [step, row, words], and a step is 64 inputs. So a tile of a plane is one run of memory.
Within a row, the pairs of codes that one thread multiplies are neighbours: pairs 0, 4, 8 and so on,
then 1, 5, 9. A weight is `scale * (code - zero) + offset`, where a `table` may stand between.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

STEP = 64
# The K formats have a second level of scales, in a word for this many steps.
STEPS_OF_A_BLOCK = 4
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_SCALE_BITS = {"byte": 8, "two bytes": 16, "half": 16, "bfloat": 16, "two halves": 32}


@dataclass(frozen=True)
class Layout:
    low_bits: int
    high_bits: int
    # What a group of inputs has. Of two, the second is its offset. With a bfloat, codes are E2M1.
    scales: Literal["byte", "two bytes", "half", "bfloat", "two halves"]
    group: int = 32
    zero: float = 0
    table: tuple[int, ...] = ()

    @property
    def scale_bits(self) -> int:
        return _SCALE_BITS[self.scales]

    @property
    def has_blocks(self) -> bool:
        return "byte" in self.scales

    @property
    def low_words(self) -> int:
        return STEP * self.low_bits // 32

    @property
    def scale_words(self) -> int:
        return STEP // self.group * self.scale_bits // 32

    @property
    def code_words(self) -> int:
        return STEP * (self.low_bits + self.high_bits) // 32

    @property
    def step_words(self) -> int:
        return self.code_words + self.scale_words

    @property
    def low_table(self) -> int:
        return _as_word(self.table[:8])

    @property
    def high_table(self) -> int:
        return _as_word(self.table[8:])

    def row_words(self, width: int) -> int:
        steps = -(-width // STEP)
        return steps * self.step_words + steps // STEPS_OF_A_BLOCK * self.has_blocks


def _as_word(entries: tuple[int, ...]) -> int:
    return int.from_bytes(bytes(each + 128 for each in entries), "little", signed=True)


LAYOUTS = {
    "Q8_0": Layout(8, 0, "half", zero=128),
    "Q5_0": Layout(4, 1, "half", zero=16),
    "Q4_0": Layout(4, 0, "half", zero=8),
    "Q5_1": Layout(4, 1, "two halves"),
    "Q4_1": Layout(4, 0, "two halves"),
    "Q6_K": Layout(4, 2, "byte", 16, zero=32),
    "Q5_K": Layout(4, 1, "two bytes"),
    "Q4_K": Layout(4, 0, "two bytes"),
    "Q3_K": Layout(2, 1, "byte", 16, zero=4),
    "Q2_K": Layout(2, 0, "two bytes", 16),
    "IQ4_NL": Layout(4, 0, "half", zero=128, table=_NONLINEAR),
    "IQ4_XS": Layout(4, 0, "byte", 16, zero=128, table=_NONLINEAR),
    "IQ3_S": Layout(4, 0, "byte", 16, zero=7.5),
    "MXFP4": Layout(4, 0, "bfloat"),
}
