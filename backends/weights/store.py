"""All models that are on this machine, whichever program keeps them."""

from __future__ import annotations

import difflib
from collections.abc import Collection

from backends.weights.hub_cache import cache_folder, cached_models
from backends.weights.ollama_store import manifests, ollama_models
from backends.weights.stored import StoredModel

_ALIKE = 0.75


def stored_models() -> list[StoredModel]:
    return sorted((*cached_models(), *ollama_models()), key=lambda each: each.name.lower())


def store_state() -> object:
    """Quick to find, and different once a model has come or gone."""
    return set(cache_folder().glob("models--*/snapshots/*/**/*")), manifests()


def suggestion(mistyped: str, names: Collection[str]) -> str:
    """Such as `; did you mean X?`, or nothing. People leave out owners and tags too."""
    spellings = {
        spelling.lower(): name
        for name in names
        for tagged in (name.rpartition("/")[2], name)
        for spelling in (tagged.partition(":")[0], tagged)
        if name != mistyped
    }
    close = difflib.get_close_matches(mistyped[:200].lower(), spellings, 1, _ALIKE)
    return f"; did you mean {spellings[close[0]]}?" if close else ""
