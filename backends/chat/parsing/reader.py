"""Reads text that arrives in pieces. Each method is a generator that yields while it needs more,
so what it finds does not depend on the pieces, and no text is read twice but a marker's start."""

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
    """The `Write` for text that is not wanted."""


@functools.cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        # Whether the text ended where its writer would have gone on.
        self.is_cut = False

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def feed(self, text: str, *, last: bool, is_cut: bool = False) -> None:
        self._text = self.unread + text
        self._at = 0
        self._ended = last
        self.is_cut = is_cut

    def skip(self, count: int) -> None:
        self._at += count

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        found = yield from self.peek()
        self._at += len(found)
        return found

    def take(self, *options: str) -> Reading[str | None]:
        """The option that comes next, if any. None of them may start with another."""
        while True:
            is_open = False
            for option in options:
                ahead = self._text[self._at : self._at + len(option)]
                if ahead == option:
                    self._at += len(option)
                    return option
                is_open |= option.startswith(ahead)
            if self._ended or not is_open:
                return None
            yield

    def span(self, characters: re.Pattern[str] = _SPACE) -> Reading[str]:
        """The run of these characters that comes next; by default, whitespace."""
        pieces = []
        while True:
            run = characters.match(self._text, self._at)
            assert run is not None
            pieces.append(run[0])
            self._at = run.end()
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str | None]:
        """Pass on the text before the first marker. Returns that, or None at the end."""
        while not (found := _any_of(markers).search(self._text, self._at)):
            text = self.unread
            held = unfinished_length(text, markers) if markers and not self._ended else 0
            write(text[: len(text) - held])
            self._at = len(self._text) - held
            if self._ended:
                return None
            yield
        write(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    # In the methods below, a pattern's length must be bounded.

    def match(
        self, pattern: regex.Pattern[str], wanted: Wanted = bool
    ) -> Reading[regex.Match[str] | None]:
        """Consume the match that comes next, if it is `wanted`."""
        found = yield from self._look(pattern)
        if not found or not wanted(found):
            return None
        self._at = found.end()
        return found

    def comes_next(self, pattern: regex.Pattern[str], wanted: Wanted = bool) -> Reading[bool]:
        """Consumes nothing. In a text that was cut, the start of a match counts too."""
        if found := (yield from self._look(pattern)):
            return wanted(found)
        return self.is_cut and bool(pattern.match(self._text, self._at, partial=True))

    def search(
        self, pattern: regex.Pattern[str], write: Write, wanted: Wanted
    ) -> Reading[regex.Match[str] | None]:
        """Pass on the text before the first match that is `wanted`, and stop at its start."""
        while True:
            found = pattern.search(self._text, self._at, partial=not self._ended)
            start = found.start() if found else len(self._text)
            write(self._text[self._at : start])
            self._at = start
            if not found and self._ended:
                return None
            if not found or not self._is_final(found):
                yield
            elif wanted(found):
                return found
            else:
                write((yield from self.character()))

    def _look(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        while found := pattern.match(self._text, self._at, partial=not self._ended):
            if self._is_final(found):
                return found
            yield
        return None

    def _is_final(self, found: regex.Match[str]) -> bool:
        """More text could change a match that reaches the end."""
        return self._ended or found.end() < len(self._text)
