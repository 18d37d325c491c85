"""The formats of weights that kernels read directly, by their GGUF names.

This is the one description of GGML's blocks. Each device derives its own layout from it, and the
way to repack a block into that layout.

A weight is `scale * group_scale * (code - zero_point)`. A format with a minimum has no zero point:
Q4_1 and Q5_1 add `minimum`, and the K-quants subtract `minimum * group_minimum`.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class BitField:
    """The bytes of a block from `start` to `end`, which hold numbers that are `bits` wide.

    GGML fills the low bits of `run` bytes with consecutive numbers, then their next bits.
    """

    start: int
    end: int
    bits: int
    run: int = 1

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1


@dataclass(frozen=True)
class SixBitPairs:
    """Twelve bytes of a block that hold eight group scales and eight group minimums."""

    start: int


@dataclass(frozen=True)
class Grid:
    """IQ3_S's codes: for every four weights, an index into a grid of 512, and their signs."""

    indices: tuple[BitField, ...]
    signs: BitField


@dataclass(frozen=True)
class StoredFormat:
    """One format's block. Where a number has several bit fields, its low bits come first."""

    name: str
    block_values: int
    block_bytes: int
    codes: tuple[BitField, ...] | Grid = ()
    # Where there is a `table`, what makes all its entries unsigned.
    zero_point: int = 0
    # What each code stands for, where that is not the code less the zero point.
    table: tuple[int, ...] = ()
    # Where the block has its scale and any minimum. E8M0 is one byte, an exponent of two.
    scale_at: int = 0
    scale_type: Literal["float16", "e8m0"] = "float16"
    minimum_at: int | None = None
    # A block of 256 is cut into groups, each with an integer scale, and then any minimums.
    group_values: int = 32
    group_scales: tuple[BitField, ...] | SixBitPairs = ()
    # A stored group scale stands for `group_scale_step * stored + group_scale_offset`.
    group_scale_step: int = 1
    group_scale_offset: int = 0

    @property
    def is_quantised(self) -> bool:
        return bool(self.codes)

    @property
    def has_minimum(self) -> bool:
        return self.minimum_at is not None

    @property
    def code_bits(self) -> tuple[int, ...]:
        """The bits of each part of a code, low ones first. A grid's weights take four."""
        if isinstance(self.codes, Grid):
            return (4,)
        return tuple(field.bits for field in self.codes)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of E2M1, to make them integers. Kernels halve the scale.
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_ODD_NUMBERS = tuple(range(-15, 16, 2))

_ALL = (
    StoredFormat("F32", 1, 4),
    StoredFormat("F16", 1, 2),
    StoredFormat("BF16", 1, 2),
    # Its codes are stored signed: flipping the top bit adds the zero point.
    StoredFormat("Q8_0", 32, 34, (BitField(2, 34, 8),), zero_point=128),
    StoredFormat("Q5_0", 32, 22, (BitField(6, 22, 4, 16), BitField(2, 6, 1)), zero_point=16),
    StoredFormat("Q4_0", 32, 18, (BitField(2, 18, 4, 16),), zero_point=8),
    StoredFormat(
        "Q4_K", 256, 144, (BitField(16, 144, 4, 32),), minimum_at=2, group_scales=SixBitPairs(4)
    ),
    StoredFormat(
        "Q5_K",
        256,
        176,
        (BitField(48, 176, 4, 32), BitField(16, 48, 1, 32)),
        minimum_at=2,
        group_scales=SixBitPairs(4),
    ),
    StoredFormat(
        "Q6_K",
        256,
        210,
        (BitField(0, 128, 4, 64), BitField(128, 192, 2, 32)),
        zero_point=32,
        scale_at=208,
        group_values=16,
        group_scales=(BitField(192, 208, 8),),
    ),
    StoredFormat("Q4_1", 32, 20, (BitField(4, 20, 4, 16),), minimum_at=2),
    StoredFormat("Q5_1", 32, 24, (BitField(8, 24, 4, 16), BitField(4, 8, 1)), minimum_at=2),
    StoredFormat(
        "Q2_K",
        256,
        84,
        (BitField(16, 80, 2, 32),),
        scale_at=80,
        minimum_at=82,
        group_values=16,
        group_scales=(BitField(0, 16, 4, 16),),
    ),
    StoredFormat(
        "Q3_K",
        256,
        110,
        (BitField(32, 96, 2, 32), BitField(0, 32, 1, 32)),
        zero_point=4,
        scale_at=108,
        group_values=16,
        group_scales=(BitField(96, 104, 4, 8), BitField(104, 108, 2, 4)),
        group_scale_offset=-32,
    ),
    # Looking the grid up in a kernel would cost too much, so each weight gets a code of its own.
    StoredFormat(
        "IQ3_S",
        256,
        110,
        Grid(indices=(BitField(2, 66, 8), BitField(66, 74, 1)), signs=BitField(74, 106, 1)),
        zero_point=15,
        table=_ODD_NUMBERS,
        group_scales=(BitField(106, 110, 4),),
        group_scale_step=2,
        group_scale_offset=1,
    ),
    StoredFormat("IQ4_NL", 32, 18, (BitField(2, 18, 4, 16),), zero_point=128, table=_NON_LINEAR),
    StoredFormat(
        "IQ4_XS",
        256,
        136,
        (BitField(8, 136, 4, 16),),
        zero_point=128,
        table=_NON_LINEAR,
        group_scales=(BitField(4, 8, 4), BitField(2, 4, 2)),
        group_scale_offset=-32,
    ),
    StoredFormat(
        "MXFP4",
        32,
        17,
        (BitField(1, 17, 4, 16),),
        zero_point=12,
        table=_TWICE_FP4,
        scale_type="e8m0",
    ),
)

KERNEL_FORMATS = {stored.name: stored for stored in _ALL}
FLOAT_FORMATS = tuple(stored.name for stored in _ALL if not stored.is_quantised)


@functools.cache
def grid_codes() -> NDArray[np.uint8]:
    """Return the four codes of each of IQ3_S's grid points. Xor with 15 negates a code."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    odd_numbers = np.asarray(IQ3_S.grid).reshape(-1, 4)
    return np.asarray((odd_numbers + 15) // 2, np.uint8)
