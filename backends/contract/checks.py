"""Checks of values that a client sent."""

from __future__ import annotations

from collections.abc import Iterable

from backends.contract.errors import RequestError


def check_number(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    """Refuse a value that is not a number from `low` to `high`. A bool is no number."""
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    is_allowed_float = isinstance(value, float) and not whole
    if (is_integer or is_allowed_float) and low <= value <= high:  # type: ignore[operator]
        return
    kind = "an integer" if whole else "a number"
    message = f"{name} must be {kind} from {low} to {high}, not {value!r:.40}"
    raise RequestError(message, param=name)


def check_token_ids(ids: Iterable[object], vocabulary: int, param: str) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            message = f"{param} has the token id {token!r:.40}; ids go from 0 to {vocabulary - 1}"
            raise RequestError(message, param=param)
