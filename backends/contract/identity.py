"""The one value that covers all that decides a reply's bits, besides the request."""

from __future__ import annotations

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

# The part that covers the files of the weights, and the config that says how they are used.
WEIGHTS = "weights"


def digest_of(value: Any) -> str:
    """Hash a JSON value, whatever the order of its keys."""
    # TOML has dates, which JSON lacks.
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def identity_of(fingerprint: str, parts: Mapping[str, str]) -> str:
    """Join the name of the arithmetic and the digests of a model's parts."""
    return f"{fingerprint}@{digest_of(dict(parts))}"


def kv_cache_identity(fingerprint: str, parts: Mapping[str, str]) -> str:
    """Narrow an identity to what decides the keys and values of given inputs.

    All other parts act through those inputs, which the hashes of a cache's blocks cover: token
    ids, and the features that an image has become."""
    return identity_of(fingerprint, {WEIGHTS: parts[WEIGHTS]})
