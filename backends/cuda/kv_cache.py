"""The memory behind the scheduler's blocks and state slots."""

from __future__ import annotations

import math

import torch

from backends.models.decoder import Decoder
from backends.models.ops import Attention, Convolve, DeltaRule, Op, Recurrent
from backends.runtime.sizing import BLOCK_SIZE, CacheCosts


def _page(layer: Attention) -> tuple[int, ...]:
    return layer.kv_heads, BLOCK_SIZE, layer.head_dim


def _state_values(layer: Op) -> int:
    match layer:
        case Convolve():
            return max(1, len(layer.taps) - 1) * layer.width
        case DeltaRule():
            return layer.key_dim * layer.width
    raise TypeError(f"{type(layer).__name__} has no state")


def cache_costs(decoder: Decoder, longest_window: int, dtype: torch.dtype) -> CacheCosts:
    whole, sliding = decoder.by_reach(longest_window)
    block, window_block = (
        sum(2 * math.prod(_page(layer)) * dtype.itemsize for layer in layers)
        for layers in (whole, sliding)
    )
    window = max((layer.window or 0 for layer in sliding), default=0)
    state = sum(4 * _state_values(layer) for layer in decoder.each(Recurrent))
    return CacheCosts(block, window, window_block, state)


class KvCache:
    """It starts with one block and one slot, which is enough to rehearse a step."""

    def __init__(
        self, decoder: Decoder, window: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._decoder, self._dtype, self._device = decoder, dtype, device
        self.sliding = set(decoder.by_reach(window)[1])
        self.allocate(1, 1, 1)

    def allocate(self, blocks: int, window_blocks: int, states: int) -> None:
        self.pages = {
            layer: torch.empty(
                (2, window_blocks if layer in self.sliding else blocks, *_page(layer)),
                dtype=self._dtype,
                device=self._device,
            ).unbind()
            for layer in self._decoder.each(Attention)
        }
        # Before the first slot lies the one that `NO_STATE` names, which stays zero.
        self.states = {
            layer: torch.zeros(1 + states, _state_values(layer), device=self._device)
            for layer in self._decoder.each(Recurrent)
        }
