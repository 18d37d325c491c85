"""The served models, by name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import TypeVar
from unicodedata import normalize

from backends.contract.errors import NotFoundError, StartupError
from backends.weights.store import suggestion
from gateway.config.schema import BackendEntry
from gateway.serving.loader import Loader
from gateway.serving.slot import ReplacedError, Slot

T = TypeVar("T")
_EXAMPLES = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Catalog:
    def __init__(self, entries: Sequence[BackendEntry], patience_seconds: float) -> None:
        self._loader = Loader(patience_seconds)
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

    async def with_slots(self, name: str | None, use: Callable[[list[Slot]], Awaitable[T]]) -> T:
        """Call `use` with the model's slots, and again if a reload replaces them while it waits."""
        while True:
            try:
                return await use(self.models[self.resolve(name)])
            except ReplacedError:
                continue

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
        """Keep the backends that are unchanged. If a new one cannot start, the old ones go on."""
        kept = await self._unchanged(entries)
        outgoing = [each for each in self.slots if each not in kept.values()]
        # Metrics carry a backend's index, so it keeps that wherever it moves in the file.
        indices = (each for each in count() if each not in {s.index for s in kept.values()})
        slots = [
            kept.get(place) or Slot(next(indices), entry, self._loader)
            for place, entry in enumerate(entries)
        ]
        new = [each for each in slots if each not in self.slots]
        failed = [each for each in kept.values() if each.load_error]
        try:
            await _prepare([*new, *failed], outgoing)
        except BaseException as error:
            for slot in new:
                slot.close()
            # Otherwise the server is shutting down.
            if isinstance(error, Exception):
                for slot in outgoing:
                    await slot.stay()
            raise
        self._offer(slots)
        for slot in outgoing:
            slot.retire()

    async def close(self) -> None:
        for slot in (*self.slots, *self._loader.residents):
            slot.close()
        await self._loader.settled()

    async def _unchanged(self, entries: Sequence[BackendEntry]) -> dict[int, Slot]:
        """Find the slots whose settings and files are as before, by their places in `entries`."""
        unmatched = [each for each in self.slots if not await each.files_changed()]
        kept = {}
        for place, entry in enumerate(entries):
            if same := next((each for each in unmatched if each.entry == entry), None):
                unmatched.remove(same)
                kept[place] = same
        return kept

    def _offer(self, slots: list[Slot]) -> None:
        self.slots, self.models = slots, dict[str, list[Slot]]()
        for slot in slots:
            for name in slot.names:
                self.models.setdefault(name, []).append(slot)


async def _prepare(slots: Sequence[Slot], outgoing: Sequence[Slot] = ()) -> None:
    """A lazy one that fails is reported, and tried again when it is asked for."""
    for slot in slots:
        await slot.fetch()
        _require(slot)
    # Before any load, which may have the outgoing ones make way.
    await _pass_weights_on(outgoing, slots)
    for slot in slots:
        if not (slot.lazy or slot.loaded):
            await slot.load(outgoing)
            _require(slot)


async def _pass_weights_on(outgoing: Sequence[Slot], successors: Sequence[Slot]) -> None:
    """Give each outgoing slot at most one heir, preferably one with its name."""
    pairs = [(old, new) for old in outgoing for new in successors]
    pairs.sort(key=lambda pair: pair[0].name != pair[1].name)
    adopted: set[Slot] = set()
    for old, new in pairs:
        if old in adopted or new.loaded or new.load_error:
            continue
        await new.adopt(old)
        _require(new)
        if new.loaded:
            adopted.add(old)


def _require(slot: Slot) -> None:
    if slot.load_error and not slot.lazy:
        raise StartupError(f"cannot serve {slot.name}: {slot.load_error}")
