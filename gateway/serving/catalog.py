"""The served models, by name."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from unicodedata import normalize

from backends.contract.errors import NotFoundError, StartupError
from gateway.config.schema import BackendEntry
from gateway.serving.slot import Slot


class Catalog:
    def __init__(self, entries: Sequence[BackendEntry]) -> None:
        self.slots = [Slot(index, entry) for index, entry in enumerate(entries)]
        self.models: dict[str, list[Slot]] = {}
        for slot in self.slots:
            for name in slot.names:
                self.models.setdefault(name, []).append(slot)

    def resolve(self, name: str | None) -> str:
        if name is None:
            return self.slots[0].name
        if name in self.models:
            return name
        # Editors and keyboards differ in whether an accent is part of its letter.
        for served in self.models:
            if len(name) <= 4 * len(served) and normalize("NFC", name) == normalize("NFC", served):
                return served
        message = f"The model {name!r:.200} does not exist. Served: {', '.join(self.models)}"
        raise NotFoundError(message, param="model", code="model_not_found")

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
                if slot.loaded:
                    stack.push_async_callback(slot.backend.close)
