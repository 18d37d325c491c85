"""How a format writes a call's arguments: as one object, as keywords, or each between tags."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from backends.chat.formats.patterns import LINE_BREAKS, escaped

# Templates print a lone constant as Python does, whatever their notation.
CONSTANTS = {
    "true": ("true", "True"),
    "false": ("false", "False"),
    "null": ("null", "None"),
}
# The keys that may stand without quotes, where a notation has such keys.
BARE_KEY = r'[^\s:<}"][^:\n]*'


@dataclass(frozen=True)
class Notation:
    """A way to write values. The defaults are JSON's."""

    # With this, a string stands unescaped between two of them, and keys stand bare.
    raw_quote: str = ""
    is_python: bool = False
    space: str = " "
    sorts_keys: bool = False

    @property
    def texts(self) -> list[str]:
        """The fixed texts that it writes, besides punctuation."""
        return [self.raw_quote]

    @property
    def values(self) -> Notation:
        return self

    def write(self, value: Any) -> str:
        comma = "," + self.space
        if isinstance(value, Mapping):
            keys = sorted(value, key=str.lower) if self.sorts_keys else value
            pairs = (f"{self._key(key)}:{self.space}{self.write(value[key])}" for key in keys)
            return "{" + comma.join(pairs) + "}"
        if isinstance(value, list):
            return "[" + comma.join(map(self.write, value)) + "]"
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        written = json.dumps(value, ensure_ascii=False)
        if self.is_python and written in CONSTANTS:
            _, in_python = CONSTANTS[written]
            return in_python
        return written

    def _key(self, key: str) -> str:
        return key if self.raw_quote and re.fullmatch(BARE_KEY, key) else self.write(key)


JSON = Notation()
PYTHON = Notation(is_python=True)


@dataclass(frozen=True)
class Keywords:
    """Arguments as in a call in Python: `(a=1, b="c")`."""

    values: ClassVar[Notation] = PYTHON
    texts: ClassVar[tuple[str, ...]] = ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        pairs = (f"{key}={PYTHON.write(value)}" for key, value in arguments.items())
        return "(" + ", ".join(pairs) + ")"


@dataclass(frozen=True)
class Tags:
    """Arguments that each stand between tags.

    They are `open`, the arguments, `close`. An argument is `before_key`, its key, `after_key`, its
    value, `after_value`. A string stands bare, so only the schema tells it from another value.

    Nothing is escaped, so a string may hold any of these tags. It ends only where the call goes on
    from there: at `after_value`, if `before_key` or `close` comes next. A model may slip, and leave
    out the closing tag or a line break beside it. The string then ends only at a key of this tool,
    or at a `close` after which the reply ends or another call starts. If a tool takes keys that
    it does not name, no key can prove anything, and a closing tag counts in any layout.
    """

    before_key: str
    after_key: str
    after_value: str
    close: str
    open: str = ""
    # If given, it replaces `after_key` before a string, and the schema is not needed for that.
    after_key_of_string: str = ""
    # How all values but strings are written.
    values: Notation = JSON

    @property
    def texts(self) -> list[str]:
        return [self.before_key, *self.key_ends, self.after_value, self.close]

    @property
    def key_ends(self) -> tuple[str, ...]:
        """The texts that may end a key, without the line break that models may leave out."""
        ends = (self.after_key, self.after_key_of_string)
        return tuple(end.removesuffix("\n") for end in ends if end)

    @property
    def breaks_before_value(self) -> bool:
        return self.after_key.endswith("\n")

    @property
    def breaks_after_value(self) -> bool:
        return self.after_value.startswith("\n")

    @property
    def closing_tag(self) -> str:
        return self.after_value.strip()

    @property
    def missing_tag(self) -> str:
        """What stands in the place of a closing tag that the model left out."""
        return "\n" if "\n" in self.after_value else ""

    @property
    def close_pattern(self) -> str:
        return LINE_BREAKS.join(map(escaped, self.close.split("\n")))

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            if isinstance(value, str):
                text = (self.after_key_of_string or self.after_key) + value
            else:
                text = self.after_key + JSON.write(value)
            written.append(self.before_key + key + text + self.after_value)
        return self.open + "".join(written) + self.close


Arguments: TypeAlias = Notation | Keywords | Tags
