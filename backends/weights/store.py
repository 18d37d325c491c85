"""All models that are on this machine, whichever program keeps them."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.weights import aliases
from backends.weights.gguf_names import usual_tag
from backends.weights.hub_cache import cache_folder, cached_models
from backends.weights.ollama_store import manifests, ollama_models
from backends.weights.short_names import short_names
from backends.weights.stored import StoredModel

SHORT_NAME = "Short name"
_LEAST_SIMILARITY = 0.75


def stored_models() -> list[StoredModel]:
    """Return a model for each name. Of two with one name, it is the one that `serve` would take."""
    cached = list(cached_models())
    models: dict[str, StoredModel] = {}
    for model in (*cached, *_by_short_names(cached), *ollama_models()):
        models[model.name] = model
    for name, path in aliases.alias_files().items():
        size = 0
        with suppress(StartupError):  # Opening it will tell what is wrong.
            alias = aliases.find_alias(name)
            size = models[alias.model].size if alias and alias.model in models else 0
        models.pop(f"{name}:latest", None)
        models[name] = StoredModel(name, aliases.STORE, size, path.stat().st_mtime)
    return sorted(models.values(), key=lambda model: model.name.lower())


def _by_short_names(cached: list[StoredModel]) -> Iterator[StoredModel]:
    for known in short_names().values():
        prefix = f"{known.repository}:"
        own = [model for model in cached if model.name.startswith(prefix)]
        by_tag = {model.name.removeprefix(prefix): model for model in own}
        if tag := usual_tag(by_tag):
            yield replace(by_tag[tag], name=known.name, store=SHORT_NAME)


def store_state() -> object:
    """Return a value that is quick to find, and changes when a model comes, goes or is remade."""
    written_at = {}
    for path in (*manifests().values(), *aliases.alias_files().values()):
        with suppress(OSError):
            written_at[path] = path.lstat().st_mtime_ns
    return set(cache_folder().glob("models--*/snapshots/*/**/*")), written_at


def suggestion(mistyped: str, names: Collection[str]) -> str:
    """Return `; did you mean X?` with the closest of the names, or nothing."""
    spellings = {}
    for name in names:
        if name == mistyped:
            continue
        # People leave out owners and tags too.
        without_owner = name.rpartition("/")[2]
        for tagged in (without_owner, name):
            spellings[tagged.partition(":")[0].lower()] = name
            spellings[tagged.lower()] = name
    close = difflib.get_close_matches(mistyped[:200].lower(), spellings, 1, _LEAST_SIMILARITY)
    return f"; did you mean {spellings[close[0]]}?" if close else ""
