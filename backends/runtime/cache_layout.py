"""Sorts a model's stateful layers into cache groups, by the specs that they declare."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from backends.models.ops.stateful import CacheSpec, IndexSpec, KvSpec, Stateful, StateSpec
from scheduler.cache.kinds import PAGED, RECURRENT, CacheKind, Windowed
from scheduler.config import SchedulerConfig


class CacheLayout:
    """The layers of each cache group. Layers of one group share their blocks or slots."""

    def __init__(self, layers: Sequence[Stateful], longest_window: int) -> None:
        """A layer whose window is longer than `longest_window` keeps all positions."""
        paged = []
        windows = {}
        recurrent = []
        for layer in layers:
            match layer.cache_spec:
                case KvSpec(window=int(window)) if 0 < window <= longest_window:
                    windows[layer] = window
                case KvSpec() | IndexSpec():
                    paged.append(layer)
                case StateSpec():
                    recurrent.append(layer)

        # This group exists even with no layer: its hashes record which prefixes are cached.
        self.groups: dict[CacheKind, list[Stateful]] = {PAGED: paged}
        if windows:
            self.groups[Windowed(max(windows.values()))] = list(windows)
        self.table_count = len(self.groups)
        if recurrent:
            self.groups[RECURRENT] = recurrent

    @classmethod
    def for_config(cls, layers: Sequence[Stateful], config: SchedulerConfig) -> CacheLayout:
        """Return the layout that a scheduler's config was sized for."""
        windows = [kind.window for kind in config.cache_groups if isinstance(kind, Windowed)]
        return cls(layers, longest_window=max(windows, default=0))

    def table_index(self, layer: Stateful) -> int:
        """Return which of `Slice.block_tables` holds an attention layer's blocks."""
        return next(index for index, layers in enumerate(self.groups.values()) if layer in layers)

    def costs(self, item_bytes: Callable[[list[CacheSpec]], int]) -> dict[CacheKind, int]:
        """Return the bytes of one block or slot in each group, given the runner's way to count."""
        return {
            kind: item_bytes([layer.cache_spec for layer in layers])
            for kind, layers in self.groups.items()
        }
