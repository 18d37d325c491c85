"""A low-rank update, and its sum with a matrix, which has the same bits on any CPU."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.tensors import Bytes, StoredTensor, decode

QUANTISED_BASE = (
    "an adapter cannot be merged into a base that is quantised; "
    "name the unquantised one with --base-model"
)
_VALUES_AT_ONCE = 1 << 21
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_DROPPED_BITS = 13


@dataclass(frozen=True)
class Update:
    """The weight gains `scale * left @ right`. DoRA then sets each output's length."""

    left: StoredTensor
    right: StoredTensor
    scale: float
    lengths: StoredTensor | None

    def transposed(self) -> Update:
        """Return the update of the transposed weight. It must have no `lengths`."""
        return Update(self.right.transposed(), self.left.transposed(), self.scale, None)

    def merged(self, base: StoredTensor) -> StoredTensor:
        # bfloat16 would round most of a small update away. float16 is as fast, and 8 times finer.
        is_float32 = base.format == "F32"
        dtype = np.float32 if is_float32 else np.float16

        def read() -> Bytes:
            left, right = _exact_factors(self.left.floats(), self.right.floats())
            rows = base.read()
            step = max(1, _VALUES_AT_ONCE // base.shape[1])
            result = np.empty(base.shape, dtype)
            for start in range(0, len(rows), step):
                part = slice(start, start + step)
                values = decode(rows[part], base.format) + left[part] @ right * self.scale
                if self.lengths:
                    # Unlike a sum, a running sum has one order.
                    norms = np.sqrt(np.cumsum(values * values, axis=1)[:, -1])
                    values *= (self.lengths.floats().ravel()[part] / norms)[:, None]
                if not np.abs(values).max() <= np.finfo(dtype).max:
                    raise StartupError("the adapter makes a weight too large, or not a number")
                result[part] = values if is_float32 else _dithered(values, start)
            return result.view(np.uint8)

        return StoredTensor("F32" if is_float32 else "F16", base.shape, read)


def in_floats(base: StoredTensor) -> StoredTensor:
    """Return a matrix in a format into which an adapter can be merged, or refuse it."""
    if base.format == "FP8":
        return base.convert("BF16")
    if base.format not in FLOAT_FORMATS:
        raise StartupError(QUANTISED_BASE)
    return base


def _dithered(values: NDArray[np.float64], first_row: int) -> NDArray[np.float32]:
    """Cut values to float16's precision, up or down by a fixed pattern that is right on average.

    Rounding to the nearest would lose every update of under half a step, all in one direction.
    """
    places = np.arange(values.size, dtype=np.uint32) + np.uint32(first_row * values.shape[1])
    noise = (places.reshape(values.shape) * _GOLDEN_RATIO) >> (32 - _DROPPED_BITS)
    bits = values.astype(np.float32).view(np.uint32) + noise
    return (bits >> _DROPPED_BITS << _DROPPED_BITS).view(np.float32)


def _exact_factors(
    left: NDArray[np.float32], right: NDArray[np.float32]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Round two factors so that their product in float64 has no rounding at all.

    They keep at least 21 bits. The product is then the same in whatever order a BLAS adds.
    """
    bits = (53 - len(right).bit_length()) // 2

    def rounded(values: NDArray[np.float32], axis: int) -> NDArray[np.float64]:
        _, exponents = np.frexp(np.abs(values).max(axis, keepdims=True))
        shift = bits - exponents
        integers = np.rint(np.ldexp(values.astype(np.float64), shift))
        return np.asarray(np.ldexp(integers, -shift))

    return rounded(left, 1), rounded(right, 0)
