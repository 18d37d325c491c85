"""Regular expressions that mean the same to llguidance and to the parser's `regex` module."""

from __future__ import annotations

from collections.abc import Iterable

# Whitespace is bounded, so that a model cannot stall in it.
GAP = r"[ \t\r\n]{0,40}"
# Templates put at most an empty line between the parts of a reply.
LINE_BREAKS = r"\n{0,2}"


def escaped(text: str) -> str:
    """Return the pattern that matches only this text."""
    return "".join(map(_escaped_character, text))


def _escaped_character(character: str) -> str:
    if character.isalnum() or not character.isascii():
        return character
    return rf"\x{ord(character):02x}"


def one_of(patterns: Iterable[str]) -> str:
    return "(?:" + "|".join(patterns) + ")"
