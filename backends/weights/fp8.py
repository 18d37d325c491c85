"""Eight-bit floats with a scale for the tensor, for each row or for each block."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.weights.tensors import Bytes, StoredTensor, decode, encode
from scheduler.arithmetic import ceil_div

SCALE_ENDINGS = ("_scale_inv", "_scale")
_USUAL_BLOCK = (128, 128)
_ROWS_AT_ONCE = 512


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


def dequantised(
    name: str, matrix: StoredTensor, scale: StoredTensor | None, block: Sequence[int] | None
) -> StoredTensor:
    """Return a matrix times its scales, in bfloat16, which is what such weights were made from."""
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

    def read() -> Bytes:
        stored = matrix.read()
        result = np.empty((rows, 2 * columns), np.uint8)
        factors = scale.floats().reshape(grid) if scale else np.ones(grid, np.float32)
        grid_rows = np.arange(rows) // rows_per_scale
        grid_columns = np.arange(columns) // columns_per_scale
        for start in range(0, rows, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            values = decode(stored[part], matrix.format) * factors[grid_rows[part]][:, grid_columns]
            result[part] = encode(values, "BF16")
        return result

    return StoredTensor("BF16", matrix.shape, read)


def _values_per_scale(values: int, scales: int, block: int) -> int | None:
    """Return how many values along one axis share a scale, or None if the counts do not fit."""
    if ceil_div(values, block) == scales:
        return block
    if values % scales == 0:
        return values // scales
    return None
