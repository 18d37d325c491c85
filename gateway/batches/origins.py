"""Keeps a job from mixing the replies of two models that go by one name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from backends.contract.errors import StartupError, UnavailableError
from gateway.serving.catalog import Catalog
from gateway.serving.model_entry import ModelEntry


@dataclass(frozen=True)
class Origin:
    """The backend that wrote a reply."""

    model: str
    # None for a server that does not tell it.
    identity: str | None
    # So that a refusal can name it, if that is what differs.
    context_length: int | None


class ModelChangedError(StartupError):
    """A job's model is no longer the one that made its earlier replies."""

    def __init__(self, model: str, difference: str) -> None:
        self.change = f"the output has replies that {model} made with {difference}"
        super().__init__(f"{self.change}; go on as the job began, or name another output")


def _origin_of(entry: ModelEntry) -> Origin:
    info = entry.info
    return Origin(entry.name, info.identity or info.exact_identity, info.context_length)


class Origins:
    """Checks that each origin of a job's replies is still among its model's backends."""

    def __init__(self, catalog: Catalog, earlier: Iterable[Origin]) -> None:
        self._catalog = catalog
        self._used = set(earlier)

    async def check_earlier(self) -> None:
        """Check an earlier run's origins. A lazy model loads, to tell its identity."""
        for model in sorted({origin.model for origin in self._used}):
            for entry in self._entries_of(model):
                try:
                    async with entry.used(self):
                        pass
                except UnavailableError as error:
                    raise StartupError(str(error)) from error
            self._check(model, self._used)

    def of_reply(self, backend_name: str | None, identity: str | None) -> Origin | None:
        """Return and check a reply's origin, which a reload or an upstream may have changed."""
        for entry in self._catalog.entries:
            if entry.label == backend_name:
                origin = _origin_of(entry)
                # The reply's own header counts, since an upstream may have been reloaded after it.
                origin = replace(origin, identity=identity or origin.identity)
                if origin not in self._used:
                    # A second origin must be present too: a replaced model's reply may come late.
                    if any(used.model == origin.model for used in self._used):
                        self._check(origin.model, [*self._used, origin])
                    self._used.add(origin)
                return origin
        return None

    def _entries_of(self, model: str) -> list[ModelEntry]:
        """Return a model's entries. If none has that name any more, any may be it."""
        entries = list(self._catalog.entries)
        return [entry for entry in entries if model in entry.names] or entries

    def _check(self, model: str, origins: Iterable[Origin]) -> None:
        present = [_origin_of(entry) for entry in self._entries_of(model)]
        identities = {origin.identity for origin in present}
        for origin in origins:
            if origin.model == model and origin.identity not in identities:
                raise ModelChangedError(model, _difference(origin, present))


def _difference(earlier: Origin, present: list[Origin]) -> str:
    if all(origin.context_length != earlier.context_length for origin in present):
        return f"a context length of {earlier.context_length} (max_model_len)"
    return "other weights, templates, defaults or arithmetic"
