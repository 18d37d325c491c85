"""How a format writes a call's arguments, where that is not one JSON object."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Templates print a lone constant as Python does, whatever their notation.
CONSTANTS = {
    "true": ("true", "True"),
    "false": ("false", "False"),
    "null": ("null", "None"),
}


@dataclass(frozen=True)
class Notation:
    """A way to write values. The defaults are JSON's."""

    # With this, a string stands unescaped between two of them, and keys stand bare.
    raw_quote: str = ""
    is_python: bool = False
    space: str = " "
    sorts_keys: bool = False

    def ordered(self, keys: Mapping[str, Any]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def write(self, value: Any) -> str:
        comma = "," + self.space
        if isinstance(value, Mapping):
            pairs = (
                f"{self.key(key)}:{self.space}{self.write(value[key])}"
                for key in self.ordered(value)
            )
            return "{" + comma.join(pairs) + "}"
        if isinstance(value, list):
            return "[" + comma.join(map(self.write, value)) + "]"
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        written = json.dumps(value, ensure_ascii=False)
        return CONSTANTS[written][self.is_python] if written in CONSTANTS else written

    def key(self, key: str) -> str:
        return key if self.raw_quote else json.dumps(key, ensure_ascii=False)


JSON = Notation()


@dataclass(frozen=True)
class NamedArguments:
    """`open`, arguments joined by `between`, `close`. An argument is `before_key`, its key,
    `after_key`, its value, `after_value`."""

    after_key: str
    close: str
    open: str = ""
    before_key: str = ""
    # With this, a string stands bare, and only the tool's schema tells it from another value.
    after_value: str = ""
    # If given, it replaces `after_key` before a string, and the schema is not needed for that.
    after_key_of_string: str = ""
    between: str = ""
    values: Notation = JSON

    @property
    def key_ends(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.after_key, self.after_key_of_string)))

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key in self.values.ordered(arguments):
            value = arguments[key]
            is_bare = bool(self.after_value) and isinstance(value, str)
            text = value if is_bare else self.values.write(value)
            key_end = self.key_ends[-1 if is_bare else 0]
            written.append(self.before_key + key + key_end + text + self.after_value)
        return self.open + self.between.join(written) + self.close
