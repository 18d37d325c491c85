"""The options that every kernel is compiled with."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any


def launch(kernel: Any, *grid: int) -> Callable[..., None]:
    """Return a function that launches a kernel on this grid."""
    # Left free to fuse a product with a sum, the compiler might round two kernels differently.
    return partial(kernel[grid], enable_fp_fusion=False)
