"""Ops that keep something between steps, and how they say what that is.

A runner sizes and lays out its cache from these specs alone, without knowing the ops.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from backends.models.ops.base import Op


@dataclass(frozen=True)
class KvSpec:
    """A key and a value for each position and KV head."""

    kv_heads: int
    head_dim: int
    # If set, only the last `window` positions are ever read.
    window: int | None
    # If set, the value is the last so many dimensions of the key, and is not kept again.
    latent_dim: int = 0


@dataclass(frozen=True)
class IndexSpec:
    """A key of floats for every `run` positions."""

    run: int
    head_dim: int


@dataclass(frozen=True)
class StateSpec:
    """A matrix of floats for each sequence, whatever its length."""

    rows: int
    width: int


CacheSpec: TypeAlias = KvSpec | IndexSpec | StateSpec


@dataclass(eq=False, repr=False)
class Stateful(Op):
    """An op of a decoder that needs a part of the cache."""

    @property
    def cache_spec(self) -> CacheSpec:
        raise NotImplementedError
