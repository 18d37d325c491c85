"""The memory behind the scheduler's blocks and state slots."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from backends.models.decoder import Decoder
from backends.models.ops.stateful import CacheSpec, IndexSpec, KvSpec, Stateful, StateSpec
from backends.runtime.cache_layout import CacheLayout
from backends.runtime.sizing import CacheCosts
from scheduler.cache.kinds import CacheKind
from scheduler.config import BLOCK_SIZE, SchedulerConfig


class Pages(NamedTuple):
    keys: torch.Tensor
    # None in latent attention.
    values: torch.Tensor | None = None


def _block_shape(spec: KvSpec | IndexSpec) -> tuple[int, ...]:
    if isinstance(spec, IndexSpec):
        return BLOCK_SIZE // spec.run, spec.head_dim
    return spec.kv_heads, BLOCK_SIZE, spec.head_dim


def _layer_bytes(spec: CacheSpec, dtype: torch.dtype) -> int:
    match spec:
        case KvSpec():
            copies = 1 if spec.latent_dim else 2
            return copies * math.prod(_block_shape(spec)) * dtype.itemsize
        case IndexSpec():
            return math.prod(_block_shape(spec)) * torch.float32.itemsize
        case StateSpec():
            return spec.rows * spec.width * torch.float32.itemsize


def cache_costs(decoder: Decoder, longest_window: int, dtype: torch.dtype) -> CacheCosts:
    layout = CacheLayout(decoder.ops_of_type(Stateful), longest_window)
    return layout.costs(lambda specs: sum(_layer_bytes(spec, dtype) for spec in specs))


class KvCache:
    """It starts with one block or slot in each group, which is enough to rehearse a step."""

    def __init__(
        self, decoder: Decoder, config: SchedulerConfig, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype = dtype
        self._device = device
        self.layout = CacheLayout.for_config(decoder.ops_of_type(Stateful), config)
        self.pages: dict[Stateful, Pages] = {}
        self.states: dict[Stateful, torch.Tensor] = {}
        self.allocate(dict.fromkeys(config.cache_groups, 1))

    def allocate(self, counts: Mapping[CacheKind, int]) -> None:
        """Replace the memory. `counts` has the blocks or slots of each group."""
        for kind, layers in self.layout.groups.items():
            for layer in layers:
                self._allocate_layer(layer, counts[kind])

    def _allocate_layer(self, layer: Stateful, count: int) -> None:
        spec = layer.cache_spec
        match spec:
            case KvSpec():
                shape = (1 if spec.latent_dim else 2, count, *_block_shape(spec))
                keys_and_values = torch.empty(shape, dtype=self._dtype, device=self._device)
                self.pages[layer] = Pages(*keys_and_values.unbind())
            case IndexSpec():
                self.pages[layer] = Pages(
                    torch.empty(count, *_block_shape(spec), device=self._device)
                )
            case StateSpec():
                # Before the first slot lies the one that `NO_STATE` names, which stays zero.
                values = spec.rows * spec.width
                self.states[layer] = torch.zeros(1 + count, values, device=self._device)
