"""An adapter that is served beside a configured backend, and its life cycle."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, replace

from backends.contract.backend import Backend
from backends.local.adapter_backend import AdapterBackend, AdapterLocation
from backends.local.backend import LocalBackend
from gateway.serving.loader import Loader
from gateway.serving.model_entry import ModelEntry
from scheduler.stats import Stats

log = logging.getLogger("tidemill.model")


@dataclass(frozen=True)
class AdapterSpec:
    name: str
    location: AdapterLocation
    # Whether it stays in memory for as long as its base does.
    is_pinned: bool = False


class AdapterEntry(ModelEntry):
    """Loads on demand, and makes way when it is idle. Whoever uses it uses its base too."""

    def __init__(self, index: int, spec: AdapterSpec, base: ModelEntry, loader: Loader) -> None:
        self.spec = spec
        self.base = base
        serving = replace(
            base.config.serving,
            served_model_name=(spec.name,),
            name=f"{base.label}:{index}",
            lazy=True,
            keep_alive=-1,
            lora_modules=(),
        )
        super().__init__(index, replace(base.config, serving=serving), loader)
        base.dependants.add(self)

    @property
    def parent_name(self) -> str:
        return self.base.name

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.base.tasks

    @property
    def problem(self) -> str | None:
        return self.base.problem or super().problem

    @property
    def is_evictable(self) -> bool:
        return self._retired or not self.spec.is_pinned

    def stats(self) -> Stats:
        """Return nothing: the base reports the engine's counts."""
        return Stats()

    @contextlib.asynccontextmanager
    async def used(self, user: object, sequences: int = 0) -> AsyncIterator[Backend]:
        async with self.base.used(user), super().used(user, sequences) as backend:
            yield backend

    async def load_now(self, outgoing: Collection[ModelEntry] = ()) -> None:
        async with self.base.used(self):
            await super().load_now()

    def _new_backend(self) -> Backend:
        return AdapterBackend(self.spec.location, self._base_backend)

    def _base_backend(self) -> LocalBackend:
        assert isinstance(self.base.backend, LocalBackend)
        return self.base.backend

    async def _load(self, outgoing: Collection[ModelEntry]) -> None:
        with self.base._held_by(self), self._noting_failure():
            if self.base.loaded:
                plan = await self._loader.load_adapter(self.backend)
                log.info("Loaded the adapter %s beside %s", self.name, self.base.name)
                self._note_loaded(plan)
        if not self.loaded:
            self.backend = self._new_backend()
        self._loading = None
