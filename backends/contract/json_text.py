"""JSON that comes inside a string, and so has not met the checks on a request's body."""

from __future__ import annotations

import json
from typing import Any

_DEEPEST = 128


def parse_json_text(text: str | bytes) -> Any:
    """Parse JSON, or raise `ValueError`.

    Deep nesting is an error too, and so is half of a surrogate pair, which nothing could encode.
    """
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    level = [value]
    for _ in range(_DEEPEST):
        strings = [node for node in level if isinstance(node, str)]
        # This raises for half of a surrogate pair.
        "".join(strings).encode()
        level = children_of(level)
        if not level:
            return value
    raise ValueError("the JSON is nested too deeply")


def children_of(nodes: list[Any]) -> list[Any]:
    """Return the items of all lists, and the keys and values of all objects, among JSON values."""
    children: list[Any] = []
    for node in nodes:
        if isinstance(node, list):
            children += node
        elif isinstance(node, dict):
            children += node.keys()
            children += node.values()
    return children
