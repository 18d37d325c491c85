"""Patterns for characters as they stand inside a quoted string, in each of their spellings."""

from __future__ import annotations

import functools
import string
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import regex

from backends.chat.formats.patterns import escaped, one_of

# Code points from a first to a last.
Ranges: TypeAlias = Sequence[tuple[int, int]]

ALL_CHARACTERS: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))
SHORT_ESCAPES = {'"': '"', "\\": "\\", "/": "/", "b": "\b", "f": "\f"}
SHORT_ESCAPES |= {"n": "\n", "r": "\r", "t": "\t"}
# No JSON encoder escapes these, so no model has learnt to.
_NEVER_ESCAPED = frozenset(string.ascii_letters + string.digits + " !#$%()*,-.:;?@[]^_{|}~")
USUALLY_ESCAPED: Ranges = (
    *((code, code) for code in range(0x80) if chr(code) not in _NEVER_ESCAPED),
    (0x80, 0xD7FF),
    ALL_CHARACTERS[1],
)
_FIRST_PAIR = 0x10000
# A class that has none of these treats all characters beyond ASCII alike.
_SEES_BEYOND_ASCII = regex.compile(r"\\[pPsSuUx]|[^\x00-\x7f]")


@dataclass(frozen=True)
class Quoting:
    """How a string stands between two of `quote`."""

    quote: str = '"'
    # Python's strings also have \', and models break lines in them.
    is_python: bool = False
    # Whether to admit escapes where all that may come is never escaped. Without them, a key or a
    # fixed value is forced text, which a model gets in its usual tokens.
    every_escape: bool = False

    def of_text(self, text: str) -> str:
        """Return the pattern for this text, in any spelling."""
        return "".join(self.of_ranges([(code, code)]) for code in map(ord, text))

    def of_ranges(self, ranges: Ranges) -> str:
        """Return the pattern for any one of these characters, in any spelling."""
        return _spellings(self, tuple(ranges))


@functools.lru_cache(4096)
def _spellings(quoting: Quoting, ranges: Ranges) -> str:
    def has(character: str) -> bool:
        return any(first <= ord(character) <= last for first, last in ranges)

    plain = _plain_class(quoting, ranges)
    size = sum(last - first + 1 for first, last in ranges)
    never_escaped = [character for character in _NEVER_ESCAPED if has(character)]
    if not quoting.every_escape and size == len(never_escaped):
        return plain
    short = dict(SHORT_ESCAPES)
    if quoting.is_python:
        short["'"] = "'"
    options = [plain] if plain else []
    options += [escaped("\\" + letter) for letter, meaning in short.items() if has(meaning)]
    options += [escape for first, last in ranges for escape in _unicode_escapes(first, last)]
    return one_of(options)


def _plain_class(quoting: Quoting, ranges: Ranges) -> str:
    """Return the class of those characters that need no escape, or nothing."""
    barred = {*range(0x20), ord(quoting.quote), ord("\\")}
    if quoting.is_python:
        barred -= {ord("\n"), ord("\t")}
    kept = []
    for first, last in ranges:
        for gap in sorted(code for code in barred if first <= code <= last):
            kept.append((first, gap - 1))
            first = gap + 1
        kept.append((first, last))
    inside = "".join(rf"\x{{{first:x}}}-\x{{{last:x}}}" for first, last in kept if first <= last)
    return f"[{inside}]" if inside else ""


def _unicode_escapes(first: int, last: int) -> Iterator[str]:
    """Yield the patterns of a range's escapes: single ones, and surrogate pairs."""
    if first < _FIRST_PAIR:
        yield _unicode_escape(first, min(last, _FIRST_PAIR - 1))
    if last >= _FIRST_PAIR:
        offsets = max(first, _FIRST_PAIR) - _FIRST_PAIR, last - _FIRST_PAIR
        for highs, lows in _split(*offsets, unit=0x400):
            high = _unicode_escape(0xD800 + highs[0], 0xD800 + highs[1])
            yield high + _unicode_escape(0xDC00 + lows[0], 0xDC00 + lows[1])


def _unicode_escape(first: int, last: int) -> str:
    return escaped("\\u") + _hexadecimal(first, last, digits=4)


def _hexadecimal(first: int, last: int, digits: int) -> str:
    """Return the pattern for the numbers of a range, in a fixed number of digits of either case."""
    if digits == 0:
        return ""
    options = []
    for (low, high), rest in _split(first, last, unit=16 ** (digits - 1)):
        leading = "".join(f"{digit:x}{digit:X}" for digit in range(low, high + 1))
        options.append(f"[{leading}]" + _hexadecimal(*rest, digits - 1))
    return one_of(options)


def _split(first: int, last: int, unit: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Cut a range into ranges of quotients by `unit`, each with its range of remainders.

    With a unit of 10, 17 to 42 is 1 with 7 to 9, 2 to 3 with 0 to 9, and 4 with 0 to 2.
    """
    low, low_rest = divmod(first, unit)
    high, high_rest = divmod(last, unit)
    if low == high:
        yield (low, low), (low_rest, high_rest)
        return
    if low_rest > 0:
        yield (low, low), (low_rest, unit - 1)
        low += 1
    if high_rest < unit - 1:
        yield (high, high), (0, high_rest)
        high -= 1
    if low <= high:
        yield (low, high), (0, unit - 1)


@functools.lru_cache(1024)
def ranges_of(atom: str) -> Ranges:
    """Return the characters that a class, an escape or a letter of a pattern matches."""
    runs = regex.compile(f"(?:{atom})+", regex.VERSION1)
    ranges = [(run.start(), run.end() - 1) for run in runs.finditer(_characters(0, 0x7F))]
    for first, last in ((0x80, 0xD7FF), ALL_CHARACTERS[1]):
        if _SEES_BEYOND_ASCII.search(atom):
            matches = runs.finditer(_characters(first, last))
            ranges += [(first + run.start(), first + run.end() - 1) for run in matches]
        elif runs.match(chr(first)):
            ranges.append((first, last))
    return tuple(ranges)


@functools.cache
def _characters(first: int, last: int) -> str:
    return "".join(map(chr, range(first, last + 1)))
