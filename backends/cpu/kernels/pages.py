"""The two formats of a page, which is one KV head's part of a block of the cache.

Either only ever holds finite numbers, which lets attention run over whole pages with a weight of
zero on stale positions.
"""

from __future__ import annotations

from backends.cpu.kernels.byte_pages import BytePages
from backends.cpu.kernels.half_pages import HalfPages


def pages_of(head_dim: int, cache_bits: int) -> HalfPages | BytePages:
    return BytePages(head_dim) if cache_bits == 8 else HalfPages(head_dim)
