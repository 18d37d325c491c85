"""The memory behind the scheduler's blocks."""

from __future__ import annotations

from itertools import accumulate

from backends.cpu.arena import Arena
from backends.cpu.kernels.rope import page_bytes
from backends.models.decoder import Decoder
from backends.models.ops import Attention

_PAGE = 4096


def _layer_bytes(layer: Attention) -> int:
    return layer.kv_heads * page_bytes(layer.head_dim)


def block_bytes(decoder: Decoder) -> int:
    size = sum(map(_layer_bytes, decoder.each(Attention)))
    # An odd number of pages spreads one head's blocks over all sets of the processor's cache.
    return (-(-size // _PAGE) | 1) * _PAGE


class KvCache:
    """A block holds all layers side by side, so that few blocks touch little memory."""

    def __init__(self, decoder: Decoder, blocks: int, arena: Arena) -> None:
        self.block_stride, layers = block_bytes(decoder), decoder.each(Attention)
        first = arena.reserve(blocks * self.block_stride)
        starts = accumulate(map(_layer_bytes, layers), initial=first)
        self.addresses = dict(zip(layers, starts, strict=False))
