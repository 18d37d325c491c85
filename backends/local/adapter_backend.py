"""An adapter behind the backend contract. It runs on the engine of its base."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from backends.contract.description import ModelDescription
from backends.contract.memory import MemoryPlan
from backends.local.backend import LocalBackend
from backends.runtime.confinement import path_within
from backends.runtime.stamps import stamps_in
from backends.weights.hub import locate

if TYPE_CHECKING:
    from backends.local.adapters import OpenedAdapter


@dataclass(frozen=True)
class AdapterLocation:
    """A path or a hub name. One that a client has given must lie `within` a folder."""

    name: str
    within: str | None = None

    def find(self, *, download: bool) -> Path:
        if self.within:
            return path_within(self.within, self.name)
        return locate(self.name, download=download)


class AdapterBackend(LocalBackend):
    """`base` gives the base's backend, which must be loaded for `plan` and `load`."""

    def __init__(self, location: AdapterLocation, base: Callable[[], LocalBackend]) -> None:
        super().__init__(base().options)
        self._location = location
        self._base = base
        self._adapter: OpenedAdapter | None = None

    def fetch(self) -> None:
        self._location.find(download=self.options.download)

    def plan(self, predecessors: object = ()) -> MemoryPlan:
        from backends.local.adapters import open_beside

        self._path = self._location.find(download=False)
        self._stamps = stamps_in(self._path)
        self._adapter = open_beside(self._base().model.core.adapter_targets, self._path)
        return self._adapter.plan

    def load(self) -> None:
        assert self._adapter is not None
        base = self._base()
        model = base.model.with_adapter(self._adapter.load())
        self._adapter = None
        # A client gets no more threads, or places for media, by naming more adapters.
        self._pools = base._pools
        self._media_places = base._media_places
        self._serve_beside(base, model)

    def describe(self) -> ModelDescription:
        return self.model.description if hasattr(self, "model") else self._base().describe()

    def files_changed(self) -> bool:
        return stamps_in(self._path) != self._stamps
