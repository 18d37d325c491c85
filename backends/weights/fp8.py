"""Eight-bit floats with a scale for the tensor, for each row or for each block."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.weights.tensors import Bytes, StoredTensor, decode, encode

SCALE_ENDINGS = ("_scale_inv", "_scale")
_USUAL_BLOCK = (128, 128)
_ROWS_AT_ONCE = 512


def is_fp8(settings: Mapping[str, Any]) -> bool:
    """Of a transformers `quantization_config`."""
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
    """In bfloat16, which is what such weights were made from."""
    rows, columns = math.prod(matrix.shape[:-1]), matrix.shape[-1]
    grid = (*(scale.shape if scale else ()), 1, 1)[:2]
    sizes = (rows, columns)
    given = zip(sizes, grid, block or _USUAL_BLOCK, strict=False)
    steps = [step if -(-size // step) == count else size / count for size, count, step in given]
    if any(step % 1 for step in steps) or (scale and math.prod(scale.shape) != math.prod(grid)):
        raise StartupError(f"the scales of {name} do not fit its shape {matrix.shape}")

    def read() -> Bytes:
        stored, result = matrix.read(), np.empty((rows, 2 * columns), np.uint8)
        factors = scale.floats().reshape(grid) if scale else np.ones(grid, np.float32)
        row_of, column_of = (
            np.arange(n) // int(step) for n, step in zip(sizes, steps, strict=True)
        )
        for start in range(0, rows, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            values = decode(stored[part], matrix.format) * factors[row_of[part]][:, column_of]
            result[part] = encode(values, "BF16")
        return result

    return StoredTensor("BF16", matrix.shape, read)
