"""From a few logits to probabilities, with the same bits on every processor."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.models import portable

# Far below what a float32 can tell from zero.
_LEAST_EXPONENT = -200.0


def softmax(logits: NDArray[Any], temperature: float = 1.0) -> NDArray[np.float64]:
    """Return the softmax of each row of finite logits."""
    exact = logits.astype(np.float64)
    below_best = (exact - exact.max(axis=-1, keepdims=True)) / temperature
    weights = portable.exps(np.maximum(below_best, _LEAST_EXPONENT))
    # The order of NumPy's plain sum may depend on the processor.
    totals = np.cumsum(weights, axis=-1)[..., -1:]
    return np.asarray(weights / totals)


def sigmoid(logits: NDArray[Any]) -> NDArray[np.float64]:
    against_zero = np.stack([logits, np.zeros_like(logits)], axis=-1)
    return softmax(against_zero)[..., 0]
