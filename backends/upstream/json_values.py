"""Takes values out of an upstream's JSON. A wrong type raises `ValueError`."""

from __future__ import annotations

from typing import Any, TypeVar

T = TypeVar("T")
_LARGEST_COUNT = 2**31 - 1


def checked(value: Any, kind: type[T]) -> T:
    """Return the value if it has this type. A float may be written as an integer."""
    if kind is float and type(value) is int and abs(value) <= _LARGEST_COUNT:
        value = float(value)
    # Every integer that we read is a count or an index.
    if kind is int and type(value) is int and not 0 <= value <= _LARGEST_COUNT:
        raise ValueError("an integer is out of range")
    if type(value) is not kind:
        raise ValueError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


def optional(value: Any, kind: type[T]) -> T | None:
    return None if value is None else checked(value, kind)


def field(node: Any, key: str, kind: type[T]) -> T:
    """Return an object's field, or the type's empty value if that is absent or null."""
    return optional(checked(node, dict).get(key), kind) or kind()
