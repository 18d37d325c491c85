"""Terminals for the text of a string that a schema restricts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import regex
from llguidance import regex_to_lark

from backends.chat.formats.patterns import escaped, one_of
from backends.chat.grammars.escapes import ALL_CHARACTERS, Quoting, ranges_of
from backends.chat.grammars.lark import matching
from backends.chat.grammars.string_formats import FORMATS
from backends.chat.schemas import Schema, TangledSchemaError

_PIECE = regex.compile(
    r"""
      (?P<flags> \(\?[a-z-]+\) )
    | (?P<open>  \( (?: \?P?<\w+> | \?[a-z-]*: )? )
    | (?P<count> (?: [*+?] | \{[0-9,\ ]+\} ) \?? )
    | (?P<class> \[ \^? \]? (?: \\. | (?&class) | [^\]\\] )* \] )
    | \\[pPxu]\{[^}]*\} | \\[pP]. | \\x.. | \\u.... | \\. | .
    """,
    regex.VERBOSE | regex.DOTALL,
)
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$"}


@dataclass(frozen=True)
class _Group:
    opening: str
    alternatives: list[list[_Item]]


_Item: TypeAlias = "str | _Group"


@dataclass(frozen=True)
class Strings:
    """Writes terminals for text between quotes or, with no `quoting`, for text that stands raw."""

    quoting: Quoting | None

    def exactly(self, text: str) -> str:
        return matching(self.quoting.of_text(text) if self.quoting else escaped(text)) or '""'

    def allowed_by(self, option: Schema) -> str:
        """The texts that fit an option's lengths and patterns, and its format if in `FORMATS`."""
        patterns = list(option.get("pattern", ()))
        if option.get("format") in FORMATS:
            patterns.append(FORMATS[option["format"]])
        tests = list(map(self.containing, patterns))
        least = int(option.get("minLength", 0))
        most = int(option["maxLength"]) if "maxLength" in option else ""
        if least or most != "" or not tests:
            tests.append(matching(f"{self._any_character}{{{least},{most}}}"))
        return "(" + " & ".join(tests) + ")"

    def containing(self, pattern: str) -> str:
        """The texts in which a schema's pattern finds a match."""
        pieces = _PIECE.finditer(pattern)
        whole = _Group("(?:", _alternatives(pieces))
        padding = self._any_character + "*"
        return matching(self._group(whole, padding, padding))

    @property
    def _any_character(self) -> str:
        return self.quoting.of_ranges(ALL_CHARACTERS) if self.quoting else "(?s:.)"

    def _group(self, group: _Group, before: str | None, after: str | None) -> str:
        """`before` and `after` are what may surround a match, unless an anchor forbids it. They
        are None inside a pattern, where no anchor can hold."""
        has_flags = regex.fullmatch(r"\(\?[a-z-]+:", group.opening)
        if has_flags and self.quoting:
            raise TangledSchemaError("pattern")
        written = one_of(self._sequence(each, before, after) for each in group.alternatives)
        return f"{group.opening}{written})" if has_flags else written

    def _sequence(self, items: list[_Item], before: str | None, after: str | None) -> str:
        items = list(items)
        while before is not None and items[:1] == ["^"]:
            before = ""
            items.pop(0)
        while after is not None and items[-1:] == ["$"]:
            after = ""
            items.pop()
        written = []
        for index, item in enumerate(items):
            if isinstance(item, str):
                written.append(self._atom(item))
                continue
            # A group at an edge may have anchors of its own, so it takes the padding inside.
            following = items[index + 1 : index + 2]
            is_repeated = any(isinstance(each, str) and _is_count(each) for each in following)
            is_first = index == 0 and not is_repeated
            is_last = not following
            written.append(
                self._group(item, before if is_first else None, after if is_last else None)
            )
            before = None if is_first else before
            after = None if is_last else after
        return (before or "") + "".join(written) + (after or "")

    def _atom(self, piece: str) -> str:
        if piece in ("^", "$"):
            raise TangledSchemaError("pattern")
        if _is_count(piece):
            return piece
        # In a schema, \d and \w are ASCII.
        atom = regex_to_lark(piece, "dw")
        if not self.quoting:
            return atom
        try:
            ranges = [(ord(piece), ord(piece))] if piece.isalnum() else ranges_of(atom)
        except regex.error:
            raise TangledSchemaError("pattern") from None
        if not ranges:
            raise TangledSchemaError("pattern")
        return self.quoting.of_ranges(ranges)


def _is_count(piece: str) -> bool:
    return piece[0] in "*+?{"


def _alternatives(pieces: Iterator[regex.Match[str]]) -> list[list[_Item]]:
    """Read to the end of the current group."""
    alternatives: list[list[_Item]] = [[]]
    for piece in pieces:
        if piece[0] == ")":
            break
        if piece["flags"]:
            # They hold for the rest of the group, so only anchors may come before them.
            if alternatives not in ([[]], [["^"]]):
                raise TangledSchemaError("pattern")
            first, *others = _alternatives(pieces)
            return [[_Group(piece[0][:-1] + ":", [alternatives[0] + first, *others])]]
        if piece[0] == "|":
            alternatives.append([])
        elif piece["open"]:
            alternatives[-1].append(_Group(piece[0], _alternatives(pieces)))
        else:
            alternatives[-1].append(_ANCHORS.get(piece[0], piece[0]))
    return alternatives
