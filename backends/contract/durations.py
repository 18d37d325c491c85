"""Lengths of time, as Ollama's `keep_alive` writes them."""

from __future__ import annotations

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"(\d{{1,19}}(?:\.\d{{0,19}})?)({'|'.join(_SECONDS)}|$)")
_A_YEAR = 365 * 24 * 3600


def parse_keep_alive(given: float | str) -> float:
    """Seconds, of a number or of a duration as Go writes them. A negative one is for ever."""
    if isinstance(given, str):
        parts = _PART.findall(size := given.removeprefix("-")[:100])
        if not parts or "".join(map("".join, parts)) != size:
            raise ValueError('give seconds, or a duration such as "5m" or "1h30m"')
        seconds = sum(float(number) * _SECONDS.get(unit, 1) for number, unit in parts)
        given = -seconds if given.startswith("-") else seconds
    return given if 0 <= given < _A_YEAR else math.inf
