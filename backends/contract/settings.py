"""Helpers for dataclasses of settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import field, fields
from typing import Any

from backends.contract.errors import StartupError


def limit(default: float, at_least: float = 1) -> Any:
    """Declare a number that only the config file sets."""
    return field(default=default, metadata={"at_least": at_least})


def setting(default: Any, explanation: str, *, at_least: float | None = None) -> Any:
    """Declare a config key that is also a flag and a TIDEMILL_* variable."""
    return field(default=default, metadata={"help": explanation, "at_least": at_least})


def check_minimums(options: Any) -> None:
    """Raise `StartupError` for a setting that is below its `at_least`."""
    for option in fields(options):
        value = getattr(options, option.name)
        minimum = option.metadata.get("at_least")
        if minimum is None or value is None:
            continue
        # Written so that NaN fails too.
        if not value >= minimum:
            raise StartupError(f"{option.name} must be at least {minimum}, not {value}")


@contextmanager
def naming_setting(name: str) -> Iterator[None]:
    """Turn a `ValueError` into a `StartupError` that names the setting."""
    try:
        yield
    except ValueError as error:
        raise StartupError(f"{name}: {error}") from error


def check_choice(name: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value is not None and value.lower() not in choices:
        raise StartupError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
