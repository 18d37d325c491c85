"""Reads arrays, tensors and columns as lists, without importing their libraries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

_SCALARS = frozenset({int, float, bool, str, type(None)})


class Array(Protocol):
    """A NumPy array or scalar, a torch tensor, or a pandas column."""

    def tolist(self) -> Any: ...


def plain(value: Any) -> Any:
    """Return a copy with lists, numbers and strings in place of all that is like them."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain_key(key): plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        # A batch may have millions of token ids, so those cost no call.
        return [item if type(item) in _SCALARS else plain(item) for item in value]
    return value


def _plain_key(key: Any) -> Any:
    return key.tolist() if getattr(key, "ndim", None) == 0 else key
