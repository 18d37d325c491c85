"""Checks the options before the first request, so that no run is lost to a typing mistake."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

import orjson

from backends.contract.errors import StartupError
from gateway.cli.bench.load import Load

_DEFAULT_CONCURRENCY = "1,4,16"
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def parse_loads(concurrency: str | None, rate: str | None, requests: int | None) -> list[Load]:
    if concurrency is None and rate is None:
        concurrency = _DEFAULT_CONCURRENCY
    clients = [int(level) for level in _levels("--concurrency", concurrency, int, 1)]
    if requests and requests < max(clients, default=0):
        raise StartupError(f"--requests {requests} cannot keep {max(clients)} clients busy")
    loads = [Load.of_clients(count, requests) for count in clients]
    loads += [Load.at_rate(level, requests) for level in _levels("--rate", rate, float, 0.001)]
    return loads


def _levels(flag: str, text: str | None, kind: type[float], least: float) -> list[float]:
    """Parse a flag's numbers, which commas separate."""
    if text is None:
        return []
    try:
        levels = [kind(word) for word in text.split(",")]
    except ValueError:
        levels = []
    if not levels or not all(least <= level <= 10_000 for level in levels):
        numbers = "whole numbers" if kind is int else "numbers"
        raise StartupError(
            f"{flag} takes {numbers} from {least} to 10000 with commas, not {text!r}"
        )
    return levels


def parse_extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = orjson.loads(text or "{}")
    except ValueError as error:
        raise StartupError(f"--extra-body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise StartupError("--extra-body must be a JSON object")
    return fields


def check_writable(flag: str, path: Path) -> None:
    if os.path.exists(path):
        writable = not os.path.isdir(path) and os.access(path, os.W_OK)
    else:
        writable = os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)
    if not writable:
        raise StartupError(f"{flag}: cannot write {path}")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise StartupError(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}")
    check_writable("--plot", path)
    if importlib.util.find_spec("matplotlib") is None:
        raise StartupError('--plot needs matplotlib: run pip install ".[plot]" in a clone')
