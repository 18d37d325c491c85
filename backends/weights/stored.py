"""A model that lies on this machine under a name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StoredModel:
    name: str
    store: str
    size: int
    modified: float
