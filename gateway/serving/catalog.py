"""The served models, by name."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from itertools import count
from unicodedata import normalize

from backends.contract.errors import NotFoundError, StartupError
from backends.weights.store import suggestion
from gateway.config.schema import BackendEntry
from gateway.serving.loader import Loader
from gateway.serving.slot import Slot

_EXAMPLES = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Catalog:
    def __init__(self, entries: Sequence[BackendEntry], patience_seconds: float) -> None:
        self._loader = Loader(patience_seconds)
        self._retiring: dict[Slot, asyncio.Task[None]] = {}
        self._offer([Slot(index, entry, self._loader) for index, entry in enumerate(entries)])

    def resolve(self, name: str | None, task: str = "generate") -> str:
        """Without a name, the first model that is not known to be unfit for the task."""
        if name is None:
            return next((each for each in self.slots if each.may_do(task)), self.slots[0]).name
        # Ollama's clients add this tag, and leave it out.
        for spelling in (name, name.removesuffix(":latest"), f"{name}:latest"):
            if spelling in self.models:
                return spelling
        # Editors and keyboards differ in whether an accent is part of its letter.
        for served in self.models:
            if len(name) <= 4 * len(served) and normalize("NFC", name) == normalize("NFC", served):
                return served
        hint = suggestion(name, self.models) or "."
        message = f"The model {name!r:.200} does not exist{hint} Served: {', '.join(self.models)}"
        raise NotFoundError(message, param="model", code="model_not_found")

    def advice(self, task: str) -> str:
        """Which models to ask instead."""
        able = [slot for slot in self.slots if slot.may_do(task)]
        if known := dict.fromkeys(slot.name for slot in able if slot.tasks):
            return f"use {' or '.join(known)}"
        if able:
            return f"try one that is not loaded yet: {', '.join(slot.name for slot in able)}"
        return f"nor can any other here. Serve one such as {_EXAMPLES[task]}"

    async def load(self) -> None:
        await _prepare(self.slots)

    async def replace(self, entries: Sequence[BackendEntry]) -> None:
        """Backends that are unchanged go on. If a new one cannot start, nothing changes."""
        spare, kept = list(self.slots), dict[int, Slot]()
        for place, entry in enumerate(entries):
            if same := next((each for each in spare if each.entry == entry), None):
                kept[place] = spare.pop(spare.index(same))
        # Metrics carry a backend's index, so it keeps that wherever it moves in the file.
        indices = (each for each in count() if each not in {s.index for s in kept.values()})
        slots = [
            kept.get(place) or Slot(next(indices), entry, self._loader)
            for place, entry in enumerate(entries)
        ]
        new = [each for each in slots if each not in self.slots]
        try:
            await _prepare([*new, *(each for each in kept.values() if each.load_error)])
        except BaseException:
            for slot in new:
                slot.close()
            raise
        self._offer(slots)
        for slot in spare:
            self._retiring[slot] = asyncio.create_task(self._retire(slot))

    async def close(self) -> None:
        for slot in (*self.slots, *self._retiring):
            slot.close()
        await self._loader.settled()

    def _offer(self, slots: list[Slot]) -> None:
        self.slots, self.models = slots, dict[str, list[Slot]]()
        for slot in slots:
            for name in slot.names:
                self.models.setdefault(name, []).append(slot)

    async def _retire(self, slot: Slot) -> None:
        await slot.retire()
        del self._retiring[slot]


async def _prepare(slots: Sequence[Slot]) -> None:
    """A lazy one that fails is reported, and tried again when it is asked for."""
    for slot in slots:
        await slot.fetch()
        _require(slot)
    for slot in slots:
        if not slot.lazy:
            await slot.load()
            _require(slot)


def _require(slot: Slot) -> None:
    if slot.load_error and not slot.lazy:
        raise StartupError(f"cannot serve {slot.name}: {slot.load_error}")
