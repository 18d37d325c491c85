"""All models that are on this machine, whichever program keeps them."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from backends.weights.hub_cache import cache_folder, cached_models
from backends.weights.ollama_store import manifests, ollama_models
from backends.weights.stored import StoredModel

_LEAST_SIMILARITY = 0.75


def stored_models() -> list[StoredModel]:
    return sorted((*cached_models(), *ollama_models()), key=lambda model: model.name.lower())


def store_state() -> object:
    """Return a value that is quick to find, and changes when a model comes or goes."""
    return set(cache_folder().glob("models--*/snapshots/*/**/*")), manifests()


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
