"""The memory behind the scheduler's blocks and state slots."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.pages import PageFormat
from backends.cpu.weights import row_stride
from backends.models.ops.stateful import CacheSpec, IndexSpec, KvSpec, Stateful, StateSpec
from backends.runtime.cache_layout import CacheLayout
from backends.runtime.sizing import CacheCosts
from scheduler.arithmetic import ceil_div
from scheduler.cache.kinds import RECURRENT, CacheKind
from scheduler.cache.offload import Region
from scheduler.config import BLOCK_SIZE, SchedulerConfig

_MEMORY_PAGE = 4096


class LayerPlace(NamedTuple):
    # The address of the layer's part of the first block or slot.
    address: int
    # The distance to the next block or slot.
    stride: int


def _layer_bytes(spec: CacheSpec, bits: int) -> int:
    match spec:
        case KvSpec():
            return spec.kv_heads * PageFormat(spec.head_dim, bits, spec.latent_dim).page_bytes
        case IndexSpec():
            return row_stride(BLOCK_SIZE // spec.run * spec.head_dim)
        case StateSpec():
            return spec.rows * row_stride(spec.width)


def _item_bytes(specs: list[CacheSpec], bits: int) -> int:
    """Return the size of a block or a slot that holds these layers."""
    if not specs:
        return 0
    pages = ceil_div(sum(_layer_bytes(spec, bits) for spec in specs), _MEMORY_PAGE)
    # An odd number of pages spreads one head's blocks over all sets of the processor's cache.
    if pages % 2 == 0:
        pages += 1
    return pages * _MEMORY_PAGE


def cache_costs(layers: list[Stateful], longest_window: int, bits: int) -> CacheCosts:
    layout = CacheLayout(layers, longest_window)
    return layout.costs(lambda specs: _item_bytes(specs, bits))


class KvCache:
    """A block or a slot holds all its layers side by side, so that few touch little memory."""

    def __init__(
        self, layers: list[Stateful], config: SchedulerConfig, bits: int, arena: Arena
    ) -> None:
        self.bits = bits
        self.layout = CacheLayout.for_config(layers, config)
        self.places: dict[Stateful, LayerPlace] = {}
        # Which of a slice's block tables holds an attention layer's blocks.
        self.table_indexes = {layer: self.layout.table_index(layer) for layer in layers}
        self.regions: dict[str, Region] = {}
        for kind, count in config.cache_groups.items():
            self.regions[kind.name] = self._allocate(arena, kind, count)

    def share(self, layers: list[Stateful], copies: list[Stateful]) -> None:
        """Let each copy of a layer use that layer's memory."""
        for layer, copy in zip(layers, copies, strict=True):
            self.places[copy] = self.places[layer]
            self.table_indexes[copy] = self.table_indexes[layer]

    def _allocate(self, arena: Arena, kind: CacheKind, count: int) -> Region:
        layers = self.layout.groups[kind]
        stride = _item_bytes([layer.cache_spec for layer in layers], self.bits)
        # Before the first slot lies the one that `NO_STATE` names, which stays zero.
        leading_bytes = stride if kind == RECURRENT else 0
        memory = arena.zeros(leading_bytes + count * stride)[leading_bytes:]
        layer_address = address(memory)
        for layer in layers:
            self.places[layer] = LayerPlace(layer_address, stride)
            layer_address += _layer_bytes(layer.cache_spec, self.bits)
        return Region(memory.data, stride)
