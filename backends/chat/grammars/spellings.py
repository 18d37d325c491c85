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
    def __init__(self, tokens: Sequence[bytes], special_ids: frozenset[int], end: int) -> None:
        self.tokens = tokens
        self.end = end
        texts = {at: each for at, each in enumerate(tokens) if at not in special_ids and at != end}
        self._of_byte = {text[0]: token for token, text in texts.items() if len(text) == 1}
        self.text = _bits([at in texts for at in range(len(tokens))])
        self.plain = self.text & _bits([bool(_PLAIN.fullmatch(each)) for each in tokens])
        self.single_bytes = list(self._of_byte.values())
        self.touchy = [token for token, text in texts.items() if b'"' in text or b"\\" in text]
        self.read = functools.lru_cache(1 << 16)(self._read)

    def one_for_each_byte(self, text: bytes) -> list[int] | None:
        """None if the vocabulary lacks one of the bytes."""
        if not self._of_byte.keys() >= set(text):
            return None
        return [self._of_byte[byte] for byte in text]

    def _read(self, token: int, unfinished: bytes) -> InQuotes | None:
        """None if the token cannot follow this start of an escape."""
        if not (found := _IN_QUOTES.fullmatch(unfinished + self.tokens[token])):
            return None
        unescaped = self.one_for_each_byte(re.sub(_ESCAPE, _unescaped, found[1]))
        rest = self.one_for_each_byte(found[3] or b"")
        if unescaped is None or rest is None:
            return None
        return InQuotes(unescaped, found[2] or b"", rest)


def meanings_of(unfinished: bytes) -> Ranges:
    """The characters that the start of an escape may turn out to name."""
    digits = unfinished.replace(b"\\", b"").replace(b"u", b"").decode()
    first, last = (int(digits[:4].ljust(4, filler), 16) for filler in "0f")
    ranges = [(max(first, low), min(last, high)) for low, high in ALL_CHARACTERS]
    first_low, last_low = (int(digits[4:].ljust(4, filler), 16) for filler in "0f")
    highs = max(first, 0xD800), min(last, 0xDBFF)
    lows = max(first_low, 0xDC00), min(last_low, 0xDFFF)
    if highs[0] <= highs[1] and lows[0] <= lows[1]:
        ranges.append((_of_pair(highs[0], lows[0]), _of_pair(highs[1], lows[1])))
    return [(low, high) for low, high in ranges if low <= high]


def _of_pair(high: int, low: int) -> int:
    return 0x10000 + (high - 0xD800) * 0x400 + low - 0xDC00


def _unescaped(escape: re.Match[bytes]) -> bytes:
    character: str = json.loads(b'"' + escape[0] + b'"')
    return character.encode()


def _bits(flags: Sequence[bool]) -> int:
    return int("".join("01"[each] for each in reversed(flags)), 2)
