"""The functions of Go's templates, and those that Ollama adds. Values are those of JSON.

A field that a value lacks is None, which acts as the empty value of any type.
"""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

_TYPESCRIPT_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "array": "any[]",
    "object": "Record<string, any>",
    "null": "null",
}


def as_text(value: Any) -> str:
    """Return what an action prints for a value. Ollama prints tools and arguments as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _equals_any(value: Any, *others: Any) -> bool:
    return any(value == other or not (value or other) for other in others)


def _length(value: Any) -> int:
    return len(value.encode()) if isinstance(value, str) else len(value or ())


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else value[key]
    return value


def _slice(value: Any, start: int = 0, end: int | None = None) -> Any:
    return value[start:end]


def _print(*values: Any) -> str:
    return "".join(map(as_text, values))


def _printf(pattern: str, *values: Any) -> str:
    remaining = iter(values)

    def formatted(verb: re.Match[str]) -> str:
        if verb[1] == "%":
            return "%"
        write = {"s": as_text, "v": as_text, "d": as_text, "q": _json}[verb[1]]
        return write(next(remaining, None))

    return re.sub(r"%(.)", formatted, pattern)


def _typescript_type(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if schema.get("anyOf"):
        return " | ".join(map(_typescript_type, schema["anyOf"]))
    given = schema.get("type") or "any"
    names = [given] if isinstance(given, str) else given
    return " | ".join(_TYPESCRIPT_TYPES.get(name, "any") for name in names)


# The functions that give a date.
DAYS_AGO = {"currentDate": 0, "yesterdayDate": 1}
# `and` and `or` are the interpreter's, since they evaluate only the arguments that they need.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "eq": _equals_any,
    "ne": lambda left, right: not _equals_any(left, right),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "len": _length,
    "index": _index,
    "slice": _slice,
    "print": _print,
    "printf": _printf,
    "json": _json,
    "toTypeScriptType": _typescript_type,
}
