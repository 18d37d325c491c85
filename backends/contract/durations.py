"""Lengths of time, as Ollama's `keep_alive` writes them."""

from __future__ import annotations

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"(\d{{1,19}}(?:\.\d{{0,19}})?)({'|'.join(_SECONDS)}|$)")
_A_YEAR = 365 * 24 * 3600


def parse_keep_alive(given: float | str) -> float:
    """Return the seconds of a number or a duration. A negative one is for ever."""
    seconds = _parse_duration(given) if isinstance(given, str) else given
    return seconds if 0 <= seconds < _A_YEAR else math.inf


def _parse_duration(text: str) -> float:
    """Return the seconds of a duration as Go writes them."""
    unsigned = text.removeprefix("-")[:100]
    parts = _PART.findall(unsigned)
    matched = "".join(number + unit for number, unit in parts)
    if not parts or matched != unsigned:
        raise ValueError('give seconds, or a duration such as "5m" or "1h30m"')
    seconds = sum(float(number) * _SECONDS.get(unit, 1) for number, unit in parts)
    return -seconds if text.startswith("-") else seconds
