"""The formats of weights that kernels read directly, by their GGUF names.

This is the one description of GGML's blocks. Each device derives its own layout from it, and the
way to repack a block into that layout.

A weight is `scale * group_scale * (code - zero_point)`. A format with a minimum has no zero point:
Q4_1 and Q5_1 add `minimum`, and the K-quants subtract `minimum * group_minimum`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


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
class StoredFormat:
    """One format's block. Where a number has several bit fields, its low bits come first."""

    name: str
    block_values: int
    block_bytes: int
    codes: tuple[BitField, ...] = ()
    # Where there is a `table`, what makes all its entries unsigned.
    zero_point: int = 0
    # What each code stands for, where that is not the code less the zero point.
    table: tuple[int, ...] = ()
    # Where the block has its scale and any minimum. E8M0 is one byte, an exponent of two.
    scale_at: int = 0
    scale_type: Literal["float16", "float32", "e8m0"] = "float16"
    minimum_at: int | None = None
    # A block of 256 is cut into groups, each with an integer scale, and then any minimums.
    group_values: int = 32
    group_scales: tuple[BitField, ...] | SixBitPairs = ()
    # A stored group scale stands for `group_scale_step * stored + group_scale_offset`.
    group_scale_step: int = 1
    group_scale_offset: int = 0
    # A constant factor on the block's scale.
    scale_unit: float = 1.0
    # Whether the file has indices into a grid, which would cost a kernel too much to look up.
    # Then the fields describe the block that `grids.py` makes of each of the file's.
    has_grid: bool = False
    # Whether a code is a signed mantissa of five bits, above a left shift of three.
    has_float_codes: bool = False

    @property
    def plain_bytes(self) -> int:
        """The size of the block that the fields describe."""
        if not self.has_grid:
            return self.block_bytes
        return self.scale_at + 2 + self.block_values // self.group_values

    @property
    def is_quantised(self) -> bool:
        return bool(self.codes)

    @property
    def has_minimum(self) -> bool:
        return self.minimum_at is not None

    @property
    def code_bits(self) -> tuple[int, ...]:
        """The bits of each part of a code, low ones first."""
        return tuple(field.bits for field in self.codes)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of E2M1, to make them integers. Kernels halve the scale.
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """Return a table for codes whose highest bit is a sign."""
    return (*magnitudes, *(-magnitude for magnitude in magnitudes))


# The fourth entries are never used.
_IQ2 = _signed(8, 25, 43, 0)
# IQ1's weights are -1, 0 or 1, plus or minus an eighth. A negative group scale stands for "minus".
_IQ1 = (-7, 1, 9, 1)


def _grid_format(
    name: str, block_bytes: int, table: tuple[int, ...], scale_unit: float, group_values: int
) -> StoredFormat:
    """Describe a block of codes, a scale, and a byte for each group that names an odd number."""
    planes = {
        4: (BitField(0, 64, 2),),
        8: (BitField(0, 64, 2), BitField(64, 96, 1)),
        16: (BitField(0, 128, 4),),
    }
    codes = planes[len(table)]
    scale_at = codes[-1].end
    return StoredFormat(
        name,
        256,
        block_bytes,
        codes,
        zero_point=-min(table),
        table=table,
        scale_at=scale_at,
        group_values=group_values,
        group_scales=(BitField(scale_at + 2, scale_at + 2 + 256 // group_values, 8),),
        group_scale_step=2,
        group_scale_offset=-15 if table == _IQ1 else 1,
        scale_unit=scale_unit,
        has_grid=True,
    )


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
    _grid_format("IQ3_S", 110, _signed(1, 3, 5, 7, 9, 11, 13, 15), 1, group_values=32),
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
    _grid_format("IQ3_XXS", 98, _signed(4, 12, 20, 28, 36, 44, 52, 62), 1 / 4, group_values=32),
    _grid_format("IQ2_S", 82, _IQ2, 1 / 8, group_values=16),
    _grid_format("IQ2_XS", 74, _IQ2, 1 / 8, group_values=16),
    _grid_format("IQ2_XXS", 66, _IQ2, 1 / 8, group_values=32),
    _grid_format("IQ1_M", 56, _IQ1, 1 / 8, group_values=8),
    _grid_format("IQ1_S", 50, _IQ1, 1 / 8, group_values=32),
    # No file has this one: `fp8.py` makes it of 8-bit floats and their scales.
    StoredFormat("FP8", 32, 36, (BitField(4, 36, 8),), scale_type="float32", has_float_codes=True),
)

KERNEL_FORMATS = {stored.name: stored for stored in _ALL}
FLOAT_FORMATS = tuple(stored.name for stored in _ALL if not stored.is_quantised)
