"""Helpers that write llguidance's Lark syntax."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# Terminals that every grammar of `Rules` has. By name, llguidance compiles them only once.
ANYTHING = "ANYTHING"
NOTHING = "NOTHING"
SPACE = "SPACE"
_ANY_BYTES = "ANY_BYTES"
_COMMON = {
    ANYTHING: "/(?s:.*)/",
    NOTHING: r"/[^\s\S]/",
    SPACE: r"/[ \t\r\n]*/",
    # Unlike with `ANYTHING`, llguidance sees at once that the negation of this is empty.
    _ANY_BYTES: f"~{NOTHING}",
}
_JSON_OPTIONS = {
    # One fixed layout: with free whitespace a model can stall in it for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Otherwise \uXXXX may name only control characters.
    "json_allow_general_unicode_escapes": True,
}


def literal(text: str) -> str:
    """Return the terminal for a fixed text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def matching(pattern: str) -> str:
    """Return the terminal for a regular expression."""
    return f"/{pattern}/" if pattern else ""


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(option.strip() or '""' for option in options) + ")"


# The next three describe texts for `without` to bar.


def starting_with(terminal: str) -> str:
    return f"{terminal} {_ANY_BYTES}"


def ending_with(terminal: str) -> str:
    return f"{_ANY_BYTES} {terminal}"


def holding(terminal: str) -> str:
    return f"{_ANY_BYTES} {terminal} {_ANY_BYTES}"


def without(terminal: str, barred: Iterable[str]) -> str:
    """Return the terminal for the texts that match `terminal` and none of `barred`."""
    barred = list(barred)
    return f"(({terminal}) & ~{either(barred)})" if barred else terminal


def json_grammar(name: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return llguidance's own grammar for a schema."""
    return {"name": name, "json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}


def inline_json(schema: Mapping[str, Any]) -> str:
    """Return a rule's body that leaves a schema to llguidance."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


class Rules:
    """Collects the rules of one grammar. Equal bodies share a name.

    llguidance's lexer takes the longest match and never goes back. So of two terminals that may
    come at one place, neither may be followed by what the other could go on with.
    """

    def __init__(self) -> None:
        self._lines = [f"{name}: {body}" for name, body in _COMMON.items()]
        self._names: dict[tuple[str, str, str], str] = {}
        self._count = 0

    def new_name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def define(self, head: str, *alternatives: str) -> None:
        self._lines.append(f"{head}: " + "\n  | ".join(alternatives))

    def rule(self, body: str) -> str:
        """Return the name of a rule with this body."""
        return self._shared("rule", "", body)

    def terminal(self, body: str) -> str:
        """Return the name of a terminal with this body."""
        return self._shared("TERMINAL", "", body)

    def lazy_terminal(self, body: str) -> str:
        """Return the name of a terminal that ends at its first match."""
        return self._shared("until", "[lazy]", self.terminal(body))

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """After an error inside, forget what was added there: it may use names that lack rules."""
        lines = len(self._lines)
        names = len(self._names)
        try:
            yield
        except Exception:
            del self._lines[lines:]
            while len(self._names) > names:
                self._names.popitem()
            raise

    def grammar(self, name: str, start: str) -> dict[str, Any]:
        return {"name": name, "lark_grammar": "\n".join([f"start: {start}", *self._lines])}

    def _shared(self, stem: str, flags: str, body: str) -> str:
        key = (stem, flags, body)
        if key not in self._names:
            self._names[key] = self.new_name(stem)
            self.define(self._names[key] + flags, body)
        return self._names[key]
