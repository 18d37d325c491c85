"""Gives each weight of GGML's grid formats a code of its own. No value changes.

Those formats store an index into a grid of points for every four or eight weights. `formats.py`
describes the blocks that are made of theirs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import Bytes

Numbers: TypeAlias = NDArray[Any]
_BITS_OF_BYTES = np.arange(256)[:, None] >> np.arange(8) & 1
# A byte of signs, each moved to the top of a nibble.
_SIGNS_IN_NIBBLES = (_BITS_OF_BYTES << np.arange(3, 32, 4)).sum(1).astype("<u4")
# Most formats store seven signs of eight. The last makes the number of minus signs even.
_EVEN_SIGNS = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)], np.uint8)


class _Parts(NamedTuple):
    """What plain blocks are made of. Each has a row for each block."""

    planes: list[Numbers]
    scale: Numbers
    group_scales: Numbers


def plain_rows(rows: Bytes, name: str) -> Bytes:
    """Return stored rows in the blocks that their format's fields describe."""
    stored = KERNEL_FORMATS[name]
    if not (stored.has_grid and len(rows)):
        return rows
    blocks = np.ascontiguousarray(rows).reshape(-1, stored.block_bytes)
    planes, scale, group_scales = _READERS[name](blocks)
    fields = [*planes, scale, group_scales.astype(np.uint8)]
    as_bytes = [np.ascontiguousarray(field).view(np.uint8) for field in fields]
    return np.hstack(as_bytes).reshape(len(rows), -1)


@functools.cache
def _points(name: str) -> NDArray[np.uint16]:
    """Return each point of a grid as 16 bits: its values' ranks among those that the grid has."""
    import gguf

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    ranks = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape))
    shifts = np.arange(0, 16, 16 // ranks.shape[1])
    return np.asarray((ranks << shifts).sum(1), "<u2")


def _fields(words: Numbers, bits: int, count: int) -> Numbers:
    """Cut each word's low end into `count` numbers."""
    shifts = np.arange(0, bits * count, bits, dtype=words.dtype)
    return np.reshape(words[..., None] >> shifts & (1 << bits) - 1, (len(words), -1))


def _words(blocks: Bytes, start: int, end: int, kind: str) -> Numbers:
    return np.ascontiguousarray(blocks[:, start:end]).view(kind)


def _indices(low_bytes: Bytes, high_bits: Numbers) -> Numbers:
    return low_bytes | high_bits.astype(np.uint16) << 8


def _iq2_xxs(blocks: Bytes) -> _Parts:
    words = _words(blocks, 2, 66, "<u4")
    indices = np.ascontiguousarray(words[:, 0::2]).view(np.uint8)
    signs = _EVEN_SIGNS[_fields(words[:, 1::2], 7, 4)]
    return _Parts([_points("IQ2_XXS")[indices], signs], blocks[:, :2], words[:, 1::2] >> 28)


def _iq2_xs(blocks: Bytes) -> _Parts:
    words = _words(blocks, 2, 66, "<u2")
    planes: list[Numbers] = [_points("IQ2_XS")[words & 511], _EVEN_SIGNS[words >> 9]]
    return _Parts(planes, blocks[:, :2], _fields(blocks[:, 66:], 4, 2))


def _iq2_s(blocks: Bytes) -> _Parts:
    indices = _indices(blocks[:, 2:34], _fields(blocks[:, 66:74], 2, 4))
    planes: list[Numbers] = [_points("IQ2_S")[indices], blocks[:, 34:66]]
    return _Parts(planes, blocks[:, :2], _fields(blocks[:, 74:], 4, 2))


def _signed_nibbles(points: Numbers, signs: Numbers) -> Numbers:
    return np.asarray(np.ascontiguousarray(points).view("<u4") | _SIGNS_IN_NIBBLES[signs])


def _iq3_xxs(blocks: Bytes) -> _Parts:
    words = _words(blocks, 66, 98, "<u4")
    codes = _signed_nibbles(_points("IQ3_XXS")[blocks[:, 2:66]], _EVEN_SIGNS[_fields(words, 7, 4)])
    return _Parts([codes], blocks[:, :2], words >> 28)


def _iq3_s(blocks: Bytes) -> _Parts:
    indices = _indices(blocks[:, 2:66], _fields(blocks[:, 66:74], 1, 8))
    codes = _signed_nibbles(_points("IQ3_S")[indices], blocks[:, 74:106])
    return _Parts([codes], blocks[:, :2], _fields(blocks[:, 106:], 4, 2))


def _ternary(indices: Numbers, scale: Numbers, sizes: Numbers, is_minus: Numbers) -> _Parts:
    """Return IQ1's parts. A group whose eighth is subtracted is negated, and so is its scale."""
    points = _points("IQ1_S")[indices]
    is_negated = np.repeat(is_minus, indices.shape[1] // is_minus.shape[1], 1)
    codes = np.where(is_negated, np.uint16(0xAAAA) - points, points)
    return _Parts([codes], scale, np.where(is_minus, 7 - sizes, 8 + sizes))


def _iq1_s(blocks: Bytes) -> _Parts:
    words = _words(blocks, 34, 50, "<u2")
    indices = _indices(blocks[:, 2:34], _fields(words, 3, 4))
    return _ternary(indices, blocks[:, :2], words >> 12 & 7, words >> 15 == 1)


def _iq1_m(blocks: Bytes) -> _Parts:
    nibbles = _fields(blocks[:, 32:48], 4, 2)
    words = _words(blocks, 48, 56, "<u2")
    # The scale's bits are the top nibbles of the words.
    scale = (words >> 12 << np.arange(0, 16, 4)).sum(1, keepdims=True).astype("<u2")
    sizes = np.repeat(_fields(words, 3, 4), 2, 1)
    return _ternary(_indices(blocks[:, :32], nibbles & 7), scale, sizes, nibbles >> 3 == 1)


_READERS: dict[str, Callable[[Bytes], _Parts]] = {
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
}
