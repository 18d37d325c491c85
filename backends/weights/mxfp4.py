"""MXFP4 as safetensors files have it, rearranged into GGML's blocks. No value changes."""

from __future__ import annotations

import numpy as np

from backends.weights.tensors import Bytes, StoredTensor


def from_mxfp4(blocks: StoredTensor, scales: StoredTensor | None) -> StoredTensor | None:
    """Join bytes of [output, block, 16] and of [output, block]. None for other tensors."""
    if not (scales and len(scales.shape) == 2 and blocks.shape == (*scales.shape, 16)):
        return None
    if blocks.format != "U8" or scales.format not in ("U8", "F8_E8M0"):
        return None
    outputs, count = scales.shape

    def read() -> Bytes:
        # A byte has two neighbours here, and in GGML a value of each half of the block.
        first, second = np.hsplit(blocks.read(), 2)
        result = np.empty((outputs * count, 17), np.uint8)
        result[:, 0] = scales.read().ravel()
        result[:, 1::2] = (first & 0x0F) | (second << 4)
        result[:, 2::2] = (first >> 4) | (second & 0xF0)
        return result.reshape(outputs, -1)

    return StoredTensor("MXFP4", (outputs, 32 * count), read)
