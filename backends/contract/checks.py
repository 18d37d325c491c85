"""Checks of values that a client sent."""

from __future__ import annotations

from collections.abc import Iterable

from backends.contract.errors import RequestError


def check_number(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # type: ignore[operator]
        kind = "an integer" if whole else "a number"
        message = f"{name} must be {kind} from {low} to {high}, not {value!r:.40}"
        raise RequestError(message, param=name)


def check_token_ids(ids: Iterable[object], vocabulary: int, param: str) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            message = f"{param} has the token id {token!r:.40}; ids go from 0 to {vocabulary - 1}"
            raise RequestError(message, param=param)
