"""The memory behind the scheduler's blocks."""

from __future__ import annotations

from backends.cpu.arena import Arena
from backends.cpu.kernels.rope import page_bytes
from backends.models.config import DecoderConfig

_PAGE = 4096


def block_bytes(config: DecoderConfig) -> int:
    size = config.layers * config.kv_heads * page_bytes(config.head_dim)
    # An odd number of pages spreads one head's blocks over all sets of the processor's cache.
    return (-(-size // _PAGE) | 1) * _PAGE


class KvCache:
    """A block holds all layers side by side, so that few blocks touch little memory."""

    def __init__(self, config: DecoderConfig, blocks: int) -> None:
        self.block_stride = block_bytes(config)
        self._layer_stride = config.kv_heads * page_bytes(config.head_dim)
        self._arena = Arena()
        self._address = self._arena.reserve(blocks * self.block_stride)

    def layer(self, index: int) -> int:
        return self._address + index * self._layer_stride
