"""Eight-bit floats with a scale for the tensor, for each row or for each block."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import Bytes, ComputedRows, StoredTensor, decode, encode
from scheduler.arithmetic import ceil_div

SCALE_ENDINGS = ("_scale_inv", "_scale")
_USUAL_BLOCK = (128, 128)
_BLOCK_VALUES = KERNEL_FORMATS["FP8"].block_values
_MANTISSA_BITS = 4
_LARGEST_SHIFT = 7


def is_fp8(settings: Mapping[str, Any]) -> bool:
    """Tell whether a transformers `quantization_config` describes FP8 weights."""
    match settings.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            return True
        case "modelopt":
            return str(settings.get("quant_algo") or "FP8").upper().startswith("FP8")
        case "compressed-tensors":
            return settings.get("format") == "float-quantized"
    return False


def with_scales(
    name: str, matrix: StoredTensor, scale: StoredTensor | None, block: Sequence[int] | None
) -> StoredTensor:
    """Return a matrix times its scales: in 8 bits if blocks of 32 fit, or else in bfloat16."""
    rows = math.prod(matrix.shape[:-1])
    columns = matrix.shape[-1]
    scale_shape = scale.shape if scale else ()
    # A scale for the tensor is a grid of 1 by 1, and one for each row has one column.
    grid = (*scale_shape, 1, 1)[:2]
    block_rows, block_columns = (block or _USUAL_BLOCK)[:2]
    rows_per_scale = _values_per_scale(rows, grid[0], block_rows)
    columns_per_scale = _values_per_scale(columns, grid[1], block_columns)
    is_a_grid = math.prod(scale_shape) == math.prod(grid)
    if rows_per_scale is None or columns_per_scale is None or not is_a_grid:
        raise StartupError(f"the scales of {name} do not fit its shape {matrix.shape}")

    def scales_of(chosen: slice, step: int) -> NDArray[np.float32]:
        """Return the scales of some rows, at every `step` columns."""
        factors = scale.floats().reshape(grid) if scale else np.ones(grid, np.float32)
        grid_rows = np.arange(rows)[chosen] // rows_per_scale
        return factors[grid_rows][:, np.arange(0, columns, step) // columns_per_scale]

    def as_blocks(chosen: slice) -> Bytes:
        stored = matrix.row_reader()(chosen)
        return _blocks(stored, matrix.format, scales_of(chosen, _BLOCK_VALUES))

    def as_floats(chosen: slice) -> Bytes:
        values = decode(matrix.row_reader()(chosen), matrix.format)
        return encode(values * scales_of(chosen, 1), "BF16")

    has_whole_blocks = columns % _BLOCK_VALUES == 0 and columns_per_scale % _BLOCK_VALUES == 0
    if has_whole_blocks and len(matrix.shape) > 1 and matrix.format != "F8_E8M0":
        return StoredTensor("FP8", matrix.shape, ComputedRows(as_blocks, range(rows)))
    return StoredTensor("BF16", matrix.shape, ComputedRows(as_floats, range(rows)))


def _blocks(stored: Bytes, name: str, scales: NDArray[np.float32]) -> Bytes:
    """Turn rows of 8-bit floats into blocks that kernels read, given a scale for each block."""
    codes, units = _recoding(name)
    values = stored.reshape(-1, _BLOCK_VALUES)
    peaks = (values & 0x7F).max(1)
    recoded = codes.take(values | peaks.astype(np.uint16)[:, None] << 8)
    block_scales = (scales.ravel() * units[peaks])[:, None].view(np.uint8)
    row_bytes = stored.shape[1] // _BLOCK_VALUES * KERNEL_FORMATS["FP8"].block_bytes
    return np.hstack([block_scales, recoded]).reshape(len(stored), row_bytes)


@functools.cache
def _recoding(name: str) -> tuple[Bytes, NDArray[np.float32]]:
    """Return the codes as [a block's largest magnitude, byte], and what 1 stands for in each.

    Values within a factor of 128 of the largest stay exact. The others are rounded, by less than
    one part in 2,048 of it. A block that is not finite gets a scale that is not.
    """
    values = decode(np.arange(256, dtype=np.uint8), name)
    largest = values[:128]
    units = np.ldexp(np.float32(1), np.frexp(largest)[1] - _MANTISSA_BITS - _LARGEST_SHIFT)
    steps = np.where(np.isfinite(values), values, 0) / units[:, None]
    shifts = np.clip(np.frexp(steps)[1] - _MANTISSA_BITS, 0, _LARGEST_SHIFT)
    mantissas = np.clip(np.rint(np.ldexp(steps, -shifts)), -15, 15).astype(np.int32)
    codes = (mantissas << 3 | shifts).astype(np.uint8)
    return codes, np.where(np.isfinite(largest), units, np.float32("nan"))


def _values_per_scale(values: int, scales: int, block: int) -> int | None:
    """Return how many values along one axis share a scale, or None if the counts do not fit."""
    if ceil_div(values, block) == scales:
        return block
    if values % scales == 0:
        return values // scales
    return None
