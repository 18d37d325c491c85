"""The served models, by name."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from unicodedata import normalize

from backends.contract.errors import NotFoundError, StartupError
from gateway.config.schema import BackendEntry
from gateway.serving.slot import Slot

_EXAMPLES = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


class Catalog:
    def __init__(self, entries: Sequence[BackendEntry]) -> None:
        self.slots = [Slot(index, entry) for index, entry in enumerate(entries)]
        self.models: dict[str, list[Slot]] = {}
        for slot in self.slots:
            for name in slot.names:
                self.models.setdefault(name, []).append(slot)

    def resolve(self, name: str | None, task: str = "generate") -> str:
        """Without a name, the first model that is not known to be unfit for the task."""
        if name is None:
            return next((each for each in self.slots if each.may_do(task)), self.slots[0]).name
        # Ollama's clients add a tag.
        for spelling in (name, name.removesuffix(":latest")):
            if spelling in self.models:
                return spelling
        # Editors and keyboards differ in whether an accent is part of its letter.
        for served in self.models:
            if len(name) <= 4 * len(served) and normalize("NFC", name) == normalize("NFC", served):
                return served
        message = f"The model {name!r:.200} does not exist. Served: {', '.join(self.models)}"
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
        # One by one, so that each sizes itself from the memory that the others left.
        for slot in self.slots:
            if not slot.lazy:
                await slot.load()
                if slot.load_error:
                    raise StartupError(f"cannot serve {slot.name}: {slot.load_error}")

    async def close(self) -> None:
        # One that fails to close does not keep the others open.
        async with contextlib.AsyncExitStack() as stack:
            for slot in self.slots:
                stack.push_async_callback(slot.close)
