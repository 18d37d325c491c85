"""Embeddings and scores, as a delta holds them."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.output import Delta

FLOATS = np.dtype("<f4")


def length_of(values: NDArray[Any]) -> float:
    """Return a vector's length. The sum is exact, and so the same on every processor."""
    return math.sqrt(math.fsum(np.square(values, dtype=np.float64).tolist()))


def packed(values: NDArray[Any], *, normalise: bool) -> bytes:
    """Return a vector as little-endian float32 values."""
    divisor = 1.0
    if normalise:
        divisor = length_of(values) or 1.0
    return (values.astype(np.float64) / divisor).astype(FLOATS).tobytes()


def ranking(choices: Sequence[Delta], top_n: int | None) -> list[dict[str, Any]]:
    """Return the documents' scores: the best first, and equal ones in their order."""
    scores = {choice.index: struct.unpack("<f", choice.vector)[0] for choice in choices}
    best = sorted(scores, key=lambda index: -scores[index])[:top_n]
    return [{"index": index, "relevance_score": scores[index]} for index in best]
