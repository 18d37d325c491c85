"""Keeps a job from mixing the replies of two models that go by one name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from backends.contract.errors import StartupError, UnavailableError
from gateway.serving.catalog import Catalog
from gateway.serving.model_entry import ModelEntry


@dataclass(frozen=True)
class Maker:
    """The backend that wrote a reply."""

    model: str
    # None for a server that does not tell it.
    identity: str | None
    # It is part of the identity, and the one part that free memory can change.
    context_length: int | None


def _maker_in(entry: ModelEntry) -> Maker:
    info = entry.info
    return Maker(entry.name, info.identity or info.exact_identity, info.context_length)


class Makers:
    """Each one that has written a reply must still be among its model's backends."""

    def __init__(self, catalog: Catalog, earlier: Iterable[Maker]) -> None:
        self._catalog = catalog
        self._used = set(earlier)

    async def check_earlier(self) -> None:
        """Loads any lazy model that an earlier run has used, since only that tells its identity."""
        for model in sorted({each.model for each in self._used}):
            for entry in self._entries_of(model):
                try:
                    async with entry.used(self):
                        pass
                except UnavailableError as error:
                    raise StartupError(str(error)) from error
            self._check(model)

    def of_reply(self, backend_name: str | None) -> Maker | None:
        """A model may change within a run too: by loading again, or behind an upstream."""
        entry = next((each for each in self._catalog.entries if each.label == backend_name), None)
        if entry is None:
            return None
        maker = _maker_in(entry)
        if maker not in self._used:
            self._check(maker.model)
            self._used.add(maker)
        return maker

    def _entries_of(self, model: str) -> list[ModelEntry]:
        """If no backend has that name any more, any of them may be the same model."""
        entries = list(self._catalog.entries)
        return [entry for entry in entries if model in entry.names] or entries

    def _check(self, model: str) -> None:
        present = [_maker_in(entry) for entry in self._entries_of(model)]
        identities = {each.identity for each in present}
        for maker in self._used:
            if maker.model == model and maker.identity not in identities:
                raise StartupError(_refusal(maker, present))


def _refusal(earlier: Maker, present: list[Maker]) -> str:
    difference = "other weights, templates, defaults or arithmetic"
    if all(each.context_length != earlier.context_length for each in present):
        difference = f"a context length of {earlier.context_length} (max_model_len)"
    return (
        f"the output has replies that {earlier.model} made with {difference}; "
        "go on as the job began, or name another output"
    )
