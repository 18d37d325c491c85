"""The memory behind the scheduler's blocks and state slots."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.pages import pages_of
from backends.cpu.weights import row_stride
from backends.models.decoder import Decoder
from backends.models.ops import Attention, Convolve, DeltaRule, Op, Recurrent
from backends.runtime.sizing import CacheCosts
from scheduler.cache import Part
from scheduler.config import SchedulerConfig
from scheduler.shelf import Region

_PAGE = 4096


def _layer_bytes(layer: Op, bits: int) -> int:
    match layer:
        case Attention():
            return layer.kv_heads * pages_of(layer.head_dim, bits).page_bytes
        case Convolve():
            return max(1, len(layer.taps) - 1) * row_stride(layer.width)
        case DeltaRule():
            return row_stride(layer.key_dim * layer.width)
    raise TypeError(f"{type(layer).__name__} has no state")


def _stride(layers: Sequence[Op], bits: int) -> int:
    size = sum(_layer_bytes(layer, bits) for layer in layers)
    # An odd number of pages spreads one head's blocks over all sets of the processor's cache.
    return (-(-size // _PAGE) | 1) * _PAGE if layers else 0


def cache_costs(decoder: Decoder, longest_window: int, bits: int) -> CacheCosts:
    """Layers whose window is longer keep their blocks for the whole context."""
    whole, sliding = decoder.by_reach(longest_window)
    window = max((layer.window or 0 for layer in sliding), default=0)
    state = _stride(decoder.each(Recurrent), bits)
    return CacheCosts(_stride(whole, bits), window, _stride(sliding, bits), state)


class KvCache:
    """A block or a slot holds all its layers side by side, so that few touch little memory."""

    def __init__(self, decoder: Decoder, config: SchedulerConfig, bits: int, arena: Arena) -> None:
        self.bits = bits
        # A layer's part of the first block or slot, and the distance to the next.
        self.places: dict[Op, tuple[int, int]] = {}
        whole, self.sliding = decoder.by_reach(config.window)
        self.regions: dict[Part, Region] = {"blocks": self._reserve(arena, whole, config.blocks)}
        self.regions["window"] = self._reserve(arena, self.sliding, config.window_blocks)
        # Before the first slot lies the one that `NO_STATE` names, which stays zero.
        self.regions["states"] = self._reserve(arena, decoder.each(Recurrent), config.states, 1)

    def _reserve(self, arena: Arena, layers: Sequence[Op], count: int, before: int = 0) -> Region:
        stride = _stride(layers, self.bits)
        memory = arena.zeros((before + count) * stride)[before * stride :]
        sizes = (_layer_bytes(layer, self.bits) for layer in layers)
        starts = accumulate(sizes, initial=address(memory))
        self.places |= {layer: (at, stride) for layer, at in zip(layers, starts, strict=False)}
        return Region(memory.data, stride)
