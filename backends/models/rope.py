"""The table of rotary angles."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.models.config import DecoderConfig

_ROWS_AT_ONCE = 4096


def rope_table(config: DecoderConfig, length: int) -> NDArray[np.float32]:
    """[position, cosines then sines]."""
    table = np.empty((length, config.head_dim), np.float32)
    for start in range(0, length, _ROWS_AT_ONCE):
        positions = np.arange(start, min(start + _ROWS_AT_ONCE, length))
        table[start : start + _ROWS_AT_ONCE] = rope_rows(config, positions[:, None])
    return table


def rope_rows(config: DecoderConfig, positions: NDArray[np.int64]) -> NDArray[np.float32]:
    """Each row has one position, or one for each frequency."""
    frequencies = np.array(config.rope_frequencies, np.float32)
    # The product is rounded to float32, as it was when the model was trained.
    angles = (positions.astype(np.float32) * frequencies).astype(np.float64)
    rows = np.hstack([np.cos(angles), np.sin(angles)])
    return np.ascontiguousarray(rows * config.rope_amplitude, np.float32)
