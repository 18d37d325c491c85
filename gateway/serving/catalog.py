"""The served models, by name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import TypeVar
from unicodedata import normalize

from backends.contract.errors import NotFoundError, StartupError
from backends.local.adapter_backend import AdapterLocation
from backends.weights.gguf_names import usual_tag
from backends.weights.hub import without_address
from backends.weights.store import suggestion
from gateway.config.schema import BackendEntry
from gateway.serving.adapter_entry import AdapterEntry, AdapterSpec
from gateway.serving.loader import Loader
from gateway.serving.model_entry import ModelEntry, ReplacedError

T = TypeVar("T")
_EXAMPLES = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "transcribe": "openai/whisper-base",
    "decide": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "score": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "token_classify": "dslim/bert-base-NER",
    "pool": "sentence-transformers/all-MiniLM-L6-v2",
}


class Catalog:
    """A model entry for each configured backend, and then for each adapter on one of those.

    Several may serve one name.
    """

    def __init__(self, configs: Sequence[BackendEntry], unload_seconds: float) -> None:
        self.entries: list[ModelEntry] = []
        self.models: dict[str, list[ModelEntry]] = {}
        self._loader = Loader(unload_seconds)
        # Those of the config's adapters that a client has unloaded or replaced.
        self._withdrawn: set[AdapterSpec] = set()
        bases = [ModelEntry(index, config, self._loader) for index, config in enumerate(configs)]
        self._serve(bases, self._adapters_of(bases, _free_indices(bases)))

    @property
    def bases(self) -> list[ModelEntry]:
        return [entry for entry in self.entries if not entry.parent_name]

    @property
    def adapters(self) -> list[AdapterEntry]:
        return [entry for entry in self.entries if isinstance(entry, AdapterEntry)]

    def resolve(self, name: str | None, task: str = "generate") -> str:
        """Return the served name that a request means, or raise `NotFoundError`.

        Without a name, that is the first model that is not known to be unfit for the task.
        """
        if not self.entries:
            raise NotFoundError("No model is served yet.", param="model", code="model_not_found")
        if name is None:
            able = [entry for entry in self.entries if entry.may_do(task)]
            # A reranker can classify too, but a classifier is made for it.
            able.sort(key=lambda entry: task == "classify" and entry.tasks[:1] == ("rerank",))
            return (able or self.entries)[0].name
        # Ollama's clients add this tag, and leave it out.
        for spelling in (name, name.removesuffix(":latest"), f"{name}:latest"):
            if spelling in self.models:
                return spelling
        alike = [served for served in self.models if _reads_alike(name, served)]
        if len(alike) == 1:
            return alike[0]
        if on_hub := self._from_the_hub(name):
            return on_hub
        hint = suggestion(name, self.models) or "."
        message = f"The model {name!r:.200} does not exist{hint} Served: {', '.join(self.models)}"
        raise NotFoundError(message, param="model", code="model_not_found")

    def _from_the_hub(self, name: str) -> str | None:
        """Find a GGUF model as Ollama's users name it: hf.co/owner/repo, with or without a type."""
        repository, _, tag = without_address(name).removesuffix(":latest").partition(":")
        by_tag = {
            served.rpartition(":")[2].upper(): served
            for served in self.models
            if "/" in served and served.rpartition(":")[0] == repository
        }
        if not tag and repository in self.models:
            return repository
        return by_tag.get(tag.upper() or usual_tag(by_tag) or "")

    async def with_entries(
        self, name: str | None, use: Callable[[list[ModelEntry]], Awaitable[T]]
    ) -> T:
        """Run `use` on the model's entries, and again if a reload replaces them while it waits."""
        while True:
            try:
                return await use(self.models[self.resolve(name)])
            except ReplacedError:
                continue

    def keep_loaded(self, name: str, seconds: float) -> None:
        """Set how long a lazy model stays loaded once it is idle."""
        # A reload may have removed the name.
        for entry in self.models.get(name, ()):
            if entry.is_evictable and entry.loaded:
                entry.keep_for(seconds)

    def advice(self, task: str) -> str:
        """Return a phrase that names the models to ask for a task."""
        able = [entry for entry in self.entries if entry.may_do(task)]
        surely_able = dict.fromkeys(entry.name for entry in able if entry.tasks)
        if surely_able:
            return f"use {' or '.join(surely_able)}"
        if able:
            return f"try one that is not loaded yet: {', '.join(entry.name for entry in able)}"
        return f"nor can any other here. Serve one such as {_EXAMPLES[task]}"

    async def load(self) -> None:
        await _prepare(self.bases)
        await _prepare_adapters(self.adapters)

    async def replace(self, configs: Sequence[BackendEntry], *, only: str | None = None) -> None:
        """Serve these backends, keeping the unchanged. If a new one fails, the old ones go on.

        If `only` one model has new weights, those load now even if it is lazy, and no other
        model's files are looked at.
        """
        kept = await self._unchanged(configs, only)
        outgoing = [entry for entry in self.bases if entry not in kept.values()]
        kept_adapters = [
            adapter
            for adapter in self.adapters
            if adapter.base in kept.values() and (only or not await _is_outdated(adapter))
        ]
        # Metrics carry a backend's index, so it keeps that wherever it moves in the file.
        free_indices = _free_indices([*kept.values(), *kept_adapters])
        entries = [
            kept.get(position) or ModelEntry(next(free_indices), config, self._loader)
            for position, config in enumerate(configs)
        ]
        new = [entry for entry in entries if entry not in self.entries]
        adapters = self._adapters_of(entries, free_indices, kept_adapters)
        new_adapters = [adapter for adapter in adapters if adapter not in kept_adapters]
        failed = [entry for entry in kept.values() if entry.load_error]
        try:
            if only:
                for entry in new:
                    await entry.load_now(outgoing)
            else:
                await _prepare([*new, *failed], outgoing)
                await _prepare_adapters(new_adapters)
        except BaseException as error:
            for entry in (*new_adapters, *new):
                entry.close()
            # Otherwise the server is shutting down.
            if isinstance(error, Exception):
                for entry in outgoing:
                    await entry.stay()
            raise
        self._withdrawn &= {spec for base in entries for spec in _configured_adapters(base)}
        self._serve(entries, adapters)

    async def add_adapter(self, spec: AdapterSpec, bases: Sequence[ModelEntry]) -> None:
        """Load an adapter beside each of a model's backends. It replaces any of its name."""
        _check_adapter_name(spec.name, self.bases)
        replaced = [adapter for adapter in self.adapters if adapter.name == spec.name]
        others = [adapter for adapter in self.adapters if adapter not in replaced]
        free_indices = _free_indices([*self.bases, *others])
        new = [AdapterEntry(next(free_indices), spec, base, self._loader) for base in bases]
        with ExitStack() as on_failure:
            for adapter in new:
                on_failure.callback(adapter.close)
                await adapter.load_now()
            on_failure.pop_all()
        self._withdraw(spec.name)
        self._serve(self.bases, [*others, *new])

    def remove_adapter(self, name: str) -> None:
        others = [adapter for adapter in self.adapters if adapter.name != name]
        if len(others) == len(self.adapters):
            message = f"there is no adapter named {name!r:.200}"
            raise NotFoundError(message, param="lora_name", code="model_not_found")
        self._withdraw(name)
        self._serve(self.bases, others)

    async def close(self) -> None:
        for entry in (*self.entries, *self._loader.residents):
            entry.close()
        await self._loader.settled()

    async def _unchanged(
        self, configs: Sequence[BackendEntry], only: str | None
    ) -> dict[int, ModelEntry]:
        """Find the entries whose settings and files are as before, by position in `configs`."""
        if only:
            unmatched = [entry for entry in self.bases if entry.name != only]
        else:
            unmatched = [entry for entry in self.bases if not await entry.files_changed()]
        kept = {}
        for position, config in enumerate(configs):
            matches = [entry for entry in unmatched if entry.config == config]
            if matches:
                kept[position] = matches[0]
                unmatched.remove(matches[0])
        return kept

    def _adapters_of(
        self,
        bases: Sequence[ModelEntry],
        indices: Iterator[int],
        kept: Sequence[AdapterEntry] = (),
    ) -> list[AdapterEntry]:
        """Return entries for the adapters in the bases' configs, and for those of clients."""
        existing = {(adapter.base, adapter.spec): adapter for adapter in kept}
        adapters = []
        for base in bases:
            configured = _configured_adapters(base)
            specs = {spec.name: spec for spec in configured if spec not in self._withdrawn}
            for adapter in self.adapters:
                is_clients = adapter.spec.location.within is not None
                if is_clients and adapter.parent_name == base.name and base.config.is_local:
                    specs[adapter.name] = adapter.spec
            for spec in specs.values():
                _check_adapter_name(spec.name, bases)
                entry = existing.get((base, spec))
                adapters.append(entry or AdapterEntry(next(indices), spec, base, self._loader))
        return adapters

    def _withdraw(self, name: str) -> None:
        """Keep the config's adapters of this name from coming back at a reload or an update."""
        for base in self.bases:
            self._withdrawn.update(spec for spec in _configured_adapters(base) if spec.name == name)

    def _serve(self, bases: Sequence[ModelEntry], adapters: Sequence[AdapterEntry]) -> None:
        """Serve these entries. All others are unloaded once their requests have ended."""
        earlier = self.entries
        self.entries = [*bases, *adapters]
        self.models = {}
        for entry in self.entries:
            for name in entry.names:
                self.models.setdefault(name, []).append(entry)
        for entry in earlier:
            if entry not in self.entries:
                entry.retire()


def _configured_adapters(base: ModelEntry) -> list[AdapterSpec]:
    paths = base.config.serving.adapters
    return [AdapterSpec(name, AdapterLocation(path)) for name, path in paths.items()]


def _free_indices(entries: Sequence[ModelEntry]) -> Iterator[int]:
    taken = {entry.index for entry in entries}
    return (index for index in count() if index not in taken)


def _check_adapter_name(name: str, bases: Sequence[ModelEntry]) -> None:
    # The log has names as they are.
    if not name.isprintable():
        raise StartupError(f"an adapter's name must be printable, unlike {name!r}")
    if any(_reads_alike(name, served) for base in bases for served in base.names):
        raise StartupError(f"the adapter {name!r} has the name of a model")


async def _is_outdated(adapter: AdapterEntry) -> bool:
    """A reload reads the config's adapters again. A client's stays until a client replaces it."""
    return not adapter.spec.location.within and await adapter.files_changed()


async def _prepare_adapters(adapters: Sequence[AdapterEntry]) -> None:
    """Fetch the config's adapters, and load those whose base is loaded, which checks them."""
    for adapter in adapters:
        if adapter.spec.location.within:
            continue
        await adapter.fetch()
        if adapter.load_error:
            raise StartupError(f"cannot serve {adapter.name}: {adapter.load_error}")
        if adapter.base.loaded:
            await adapter.load_now()


async def _prepare(entries: Sequence[ModelEntry], outgoing: Sequence[ModelEntry] = ()) -> None:
    """Fetch the entries' files, and load those that are not lazy."""
    for entry in entries:
        await entry.fetch()
        _raise_if_failed(entry)
    # Before any load, which may have the outgoing ones make way.
    await _pass_weights_on(outgoing, entries)
    for entry in entries:
        if not (entry.lazy or entry.loaded):
            await entry.load(outgoing)
            _raise_if_failed(entry)


async def _pass_weights_on(
    outgoing: Sequence[ModelEntry], successors: Sequence[ModelEntry]
) -> None:
    """Let at most one successor adopt each outgoing entry, preferably one with its name."""
    pairs = [(old, new) for old in outgoing for new in successors]
    pairs.sort(key=lambda pair: pair[0].name != pair[1].name)
    adopted: set[ModelEntry] = set()
    for old, new in pairs:
        if old in adopted or new.loaded or new.load_error:
            continue
        await new.adopt(old)
        _raise_if_failed(new)
        if new.loaded:
            adopted.add(old)


def _raise_if_failed(entry: ModelEntry) -> None:
    # A lazy one that fails is reported, and tried again when it is asked for.
    if entry.load_error and not entry.lazy:
        raise StartupError(f"cannot serve {entry.name}: {entry.load_error}")


def _reads_alike(asked: str, served: str) -> bool:
    """Ollama ignores case, and editors differ in whether an accent is part of its letter."""

    def plain(name: str) -> str:
        return normalize("NFC", name).lower().removesuffix(":latest")

    # A long text is never normalised.
    return len(asked) <= 4 * len(f"{served}:latest") and plain(asked) == plain(served)
