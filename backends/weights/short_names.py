"""Short names for popular models on the hub, such as qwen3.5:4b."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

# Packed weights are a little larger than their file, and the cache needs room too.
_MEMORY_PER_FILE_BYTE = 1.5
_MOST_SUGGESTIONS = 4


@dataclass(frozen=True)
class ShortName:
    name: str
    repository: str
    gigabytes: float
    source: str
    downloaded: bool
    suggested: bool = False


@cache
def short_names() -> dict[str, ShortName]:
    table = tomllib.loads(files(__package__).joinpath("short_names.toml").read_text("utf-8"))
    return {name: ShortName(name, **entry) for name, entry in table["models"].items()}


def short_name(name: str) -> ShortName | None:
    return short_names().get(name.lower())


def suggestions_for(memory_bytes: int) -> list[ShortName]:
    """Return the largest few of the suggested models that fit, the smallest first."""
    fitting = [
        model
        for model in short_names().values()
        if model.suggested and model.gigabytes * 1e9 * _MEMORY_PER_FILE_BYTE <= memory_bytes
    ]
    return sorted(fitting, key=lambda model: model.gigabytes)[-_MOST_SUGGESTIONS:]
