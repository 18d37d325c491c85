"""JSON that comes inside a string, and so has not met the checks on a request's body."""

from __future__ import annotations

import json
from typing import Any

_DEEPEST = 128


def parse_json_text(text: str | bytes) -> Any:
    """Raises `ValueError` also for deep nesting, and for half of a surrogate pair, which no later
    step could encode."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    level = [value]
    for _ in range(_DEEPEST):
        "".join(each for each in level if isinstance(each, str)).encode()
        lists = [each for node in level if isinstance(node, list | dict) for each in node]
        level = lists + [each for node in level if isinstance(node, dict) for each in node.values()]
        if not level:
            return value
    raise ValueError("the JSON is nested too deeply")
