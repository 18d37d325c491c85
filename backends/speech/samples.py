"""Sound as the model takes it."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# One channel, at `SAMPLE_RATE`.
Samples: TypeAlias = NDArray[np.int16]
FULL_SCALE = 1 << 15


def to_samples(values: NDArray[np.float32]) -> Samples:
    """Round floats whose full scale is one, and clip them."""
    scaled = np.rint(np.nan_to_num(values).clip(-1, 1).astype(np.float32) * FULL_SCALE)
    return np.asarray(scaled.clip(max=FULL_SCALE - 1).astype(np.int16))
