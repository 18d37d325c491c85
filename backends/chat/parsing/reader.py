"""Reads streamed text with generators.

Each method yields while it needs more text, and returns what it has read. A parser is written as
if it had the whole text, with `yield from` before each read, and is resumed after each `feed`.
So no result depends on how the text was cut, and no text is read twice but a marker's start.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

from backends.text.stops import unfinished_length

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Write: TypeAlias = Callable[[str], object]
Wanted: TypeAlias = Callable[[regex.Match[str]], bool]

_SPACE = re.compile(r"[ \t\r\n]*")


def discard(_text: str) -> None:
    """Write a text nowhere."""


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class Reader:
    """A position in the text that has arrived so far."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        # Whether the text ended where its writer would have gone on.
        self.is_cut = False

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    def feed(self, text: str, *, last: bool, is_cut: bool = False) -> None:
        """Append text. The `last` text `is_cut` if its writer would have gone on."""
        self._text = self.unread + text
        self._position = 0
        self._ended = last
        self.is_cut = is_cut

    def skip(self, count: int) -> None:
        self._position += count

    def peek(self) -> Reading[str]:
        """Return the next character without consuming it, or nothing at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def character(self) -> Reading[str]:
        """Consume and return the next character, or nothing at the end."""
        character = yield from self.peek()
        self._position += len(character)
        return character

    def take(self, *options: str) -> Reading[str | None]:
        """Consume and return the option that comes next, if any. None may start with another."""
        while True:
            may_yet_match = False
            for option in options:
                ahead = self._text[self._position : self._position + len(option)]
                if ahead == option:
                    self._position += len(option)
                    return option
                may_yet_match |= option.startswith(ahead)
            if self._ended or not may_yet_match:
                return None
            yield

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Consume and return the run of these characters that comes next; by default, spaces."""
        chunks = []
        while True:
            run = characters.match(self._text, self._position)
            assert run is not None
            chunks.append(run[0])
            self._position = run.end()
            if self._position < len(self._text) or self._ended:
                return "".join(chunks)
            yield

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Write the text before the first marker. Consume and return that, or None at the end."""
        while True:
            match = _any_of(markers).search(self._text, self._position)
            if match:
                write(self._text[self._position : match.start()])
                self._position = match.end()
                return match[0]
            text = self.unread
            held = unfinished_length(text, markers) if markers and not self._ended else 0
            write(text[: len(text) - held])
            self._position = len(self._text) - held
            if self._ended:
                return None
            yield

    # In the methods below, a pattern's length must be bounded.

    def match(
        self, pattern: regex.Pattern[str], wanted: Wanted = bool
    ) -> Reading[regex.Match[str] | None]:
        """Consume the match that comes next, if it is `wanted`."""
        match = yield from self._look(pattern)
        if not match or not wanted(match):
            return None
        self._position = match.end()
        return match

    def comes_next(self, pattern: regex.Pattern[str], wanted: Wanted = bool) -> Reading[bool]:
        """Tell whether a `wanted` match comes next. In a text that was cut, its start counts."""
        match = yield from self._look(pattern)
        if match:
            return wanted(match)
        return self.is_cut and bool(pattern.match(self._text, self._position, partial=True))

    def search(
        self, pattern: regex.Pattern[str], write: Write, wanted: Wanted
    ) -> Reading[regex.Match[str] | None]:
        """Write the text before the first match that is `wanted`, and stop at its start."""
        while True:
            match = pattern.search(self._text, self._position, partial=not self._ended)
            start = match.start() if match else len(self._text)
            write(self._text[self._position : start])
            self._position = start
            if not match and self._ended:
                return None
            if not match or not self._is_final(match):
                yield
            elif wanted(match):
                return match
            else:
                character = yield from self.character()
                write(character)

    def _look(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        while match := pattern.match(self._text, self._position, partial=not self._ended):
            if self._is_final(match):
                return match
            yield
        return None

    def _is_final(self, match: regex.Match[str]) -> bool:
        """Tell whether no further text can change a match."""
        return self._ended or match.end() < len(self._text)
