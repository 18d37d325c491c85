"""What a vocabulary's tokens mean inside a quoted string."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from backends.chat.grammars.escapes import ALL_CHARACTERS, Ranges

_PLAIN = re.compile(rb'[^"\\\x00-\x1f]+')
_ESCAPE = (
    rb'\\["\\/bfnrt]'
    rb"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
    rb"|\\u(?i:(?!d[89a-f])[0-9a-f]{4})"
)
_UNFINISHED = rb"\\u(?i:d[89ab][0-9a-f]{2})(?:\\(?:u[0-9a-fA-F]{0,3})?)?|\\(?:u[0-9a-fA-F]{0,3})?"
_IN_QUOTES = re.compile(
    rb'((?:[^"\\\x00-\x1f]|%b)*)(?:(%b)|(".*))?' % (_ESCAPE, _UNFINISHED), re.DOTALL
)


class InQuotes(NamedTuple):
    """Text inside quotes, with tokens of one byte each."""

    unescaped: list[int]
    # The start of an escape at its end.
    unfinished: bytes
    # From the closing quote on.
    rest: list[int]


class Spellings:
    """Sorts a vocabulary's tokens by what they may do in a string."""

    def __init__(self, tokens: Sequence[bytes], special_ids: frozenset[int], end: int) -> None:
        self.tokens = tokens
        self.end = end
        no_text = special_ids | {end}
        texts = {token: text for token, text in enumerate(tokens) if token not in no_text}
        self._of_byte = {text[0]: token for token, text in texts.items() if len(text) == 1}
        # Two masks: the tokens that are text, and those of them that need no escape.
        self.text = _bits([token in texts for token in range(len(tokens))])
        self.plain = self.text & _bits([bool(_PLAIN.fullmatch(text)) for text in tokens])
        self.single_bytes = list(self._of_byte.values())
        self.with_quote_or_backslash = [
            token for token, text in texts.items() if b'"' in text or b"\\" in text
        ]
        self.read = functools.lru_cache(1 << 16)(self._read)

    def one_for_each_byte(self, text: bytes) -> list[int] | None:
        """Return a token for each byte, or None if the vocabulary lacks one."""
        if not self._of_byte.keys() >= set(text):
            return None
        return [self._of_byte[byte] for byte in text]

    def _read(self, token: int, unfinished: bytes) -> InQuotes | None:
        """Read a token after the start of an escape. Return None if it cannot stand there."""
        match = _IN_QUOTES.fullmatch(unfinished + self.tokens[token])
        if not match:
            return None
        inside, new_unfinished, after = match.groups(b"")
        unescaped = self.one_for_each_byte(re.sub(_ESCAPE, _unescaped, inside))
        rest = self.one_for_each_byte(after)
        if unescaped is None or rest is None:
            return None
        return InQuotes(unescaped, new_unfinished, rest)


def meanings_of(unfinished: bytes) -> Ranges:
    """Return the characters that the start of an escape may turn out to name."""
    digits = unfinished.replace(b"\\", b"").replace(b"u", b"").decode()
    ranges = [_completions(digits[:4], low, high) for low, high in ALL_CHARACTERS]
    # It may also be the start of a surrogate pair.
    first_high, last_high = _completions(digits[:4], 0xD800, 0xDBFF)
    first_low, last_low = _completions(digits[4:], 0xDC00, 0xDFFF)
    if first_high <= last_high and first_low <= last_low:
        ranges.append((_of_pair(first_high, first_low), _of_pair(last_high, last_low)))
    return [(first, last) for first, last in ranges if first <= last]


def _completions(digits: str, low: int, high: int) -> tuple[int, int]:
    """Return the range of four-digit codes that start with `digits`, cut to `low` and `high`."""
    first = int(digits.ljust(4, "0"), 16)
    last = int(digits.ljust(4, "f"), 16)
    return max(first, low), min(last, high)


def _of_pair(high: int, low: int) -> int:
    return 0x10000 + (high - 0xD800) * 0x400 + low - 0xDC00


def _unescaped(escape: re.Match[bytes]) -> bytes:
    character: str = json.loads(b'"' + escape[0] + b'"')
    return character.encode()


def _bits(flags: Sequence[bool]) -> int:
    """Pack flags into an integer, with the first in its lowest bit."""
    digits = ("1" if flag else "0" for flag in reversed(flags))
    return int("".join(digits), 2)
