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
from backends.chat.grammars.string_formats import STRING_FORMATS
from backends.chat.schemas import Schema, UnsupportedSchemaError

_LEXEME = regex.compile(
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
        """Return the terminal for one text."""
        pattern = self.quoting.of_text(text) if self.quoting else escaped(text)
        return matching(pattern) or '""'

    def allowed_by(self, option: Schema) -> str:
        """Return the terminal for an option's lengths, patterns and known format."""
        patterns = list(option.get("pattern", ()))
        if option.get("format") in STRING_FORMATS:
            patterns.append(STRING_FORMATS[option["format"]])
        conditions = list(map(self.containing, patterns))
        min_length = int(option.get("minLength", 0))
        max_length = int(option["maxLength"]) if "maxLength" in option else ""
        if min_length or max_length != "" or not conditions:
            conditions.append(matching(f"{self._any_character}{{{min_length},{max_length}}}"))
        return "(" + " & ".join(conditions) + ")"

    def containing(self, pattern: str) -> str:
        """Return the terminal for the texts in which a schema's pattern finds a match."""
        lexemes = _LEXEME.finditer(pattern)
        whole = _Group("(?:", _parse_alternatives(lexemes))
        padding = self._any_character + "*"
        return matching(self._group(whole, padding, padding))

    @property
    def _any_character(self) -> str:
        return self.quoting.of_ranges(ALL_CHARACTERS) if self.quoting else "(?s:.)"

    def _group(self, group: _Group, before: str | None, after: str | None) -> str:
        """Translate a group of a pattern.

        `before` and `after` are what may surround a match, unless an anchor forbids it. They are
        None inside a pattern, where no anchor can hold.
        """
        has_flags = regex.fullmatch(r"\(\?[a-z-]+:", group.opening)
        if has_flags and self.quoting:
            raise UnsupportedSchemaError("pattern")
        written = one_of(self._sequence(items, before, after) for items in group.alternatives)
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
            is_last = index == len(items) - 1
            following = None if is_last else items[index + 1]
            is_repeated = isinstance(following, str) and _is_quantifier(following)
            inner_before = None
            inner_after = None
            if index == 0 and not is_repeated:
                inner_before = before
                before = None
            if is_last:
                inner_after = after
                after = None
            written.append(self._group(item, inner_before, inner_after))
        return (before or "") + "".join(written) + (after or "")

    def _atom(self, lexeme: str) -> str:
        if lexeme in ("^", "$"):
            raise UnsupportedSchemaError("pattern")
        if _is_quantifier(lexeme):
            return lexeme
        # In a schema, \d and \w are ASCII.
        atom = regex_to_lark(lexeme, "dw")
        if not self.quoting:
            return atom
        try:
            ranges = [(ord(lexeme), ord(lexeme))] if lexeme.isalnum() else ranges_of(atom)
        except regex.error:
            raise UnsupportedSchemaError("pattern") from None
        if not ranges:
            raise UnsupportedSchemaError("pattern")
        return self.quoting.of_ranges(ranges)


def _is_quantifier(lexeme: str) -> bool:
    return lexeme[0] in "*+?{"


def _parse_alternatives(lexemes: Iterator[regex.Match[str]]) -> list[list[_Item]]:
    """Read to the end of the current group."""
    alternatives: list[list[_Item]] = [[]]
    for lexeme in lexemes:
        if lexeme[0] == ")":
            break
        if lexeme["flags"]:
            # They hold for the rest of the group, so only anchors may come before them.
            if alternatives not in ([[]], [["^"]]):
                raise UnsupportedSchemaError("pattern")
            first, *others = _parse_alternatives(lexemes)
            return [[_Group(lexeme[0][:-1] + ":", [alternatives[0] + first, *others])]]
        if lexeme[0] == "|":
            alternatives.append([])
        elif lexeme["open"]:
            alternatives[-1].append(_Group(lexeme[0], _parse_alternatives(lexemes)))
        else:
            alternatives[-1].append(_ANCHORS.get(lexeme[0], lexeme[0]))
    return alternatives
