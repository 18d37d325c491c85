"""Holds a tool's one string argument to a grammar of its own.

That grammar cannot be part of the reply's: the string may be escaped, and llguidance's lexer never
goes back. So the reply's grammar has a hole there, and a second matcher reads the unescaped text.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from llguidance import LLMatcher

from backends.chat.lark import literal
from backends.chat.notation import JSON
from backends.chat.tool_format import ToolFormat
from backends.contract.errors import RequestError
from backends.contract.request import FREE_INPUT

# The tokens that a matcher allows, one bit for each.
Allowed: TypeAlias = Callable[[LLMatcher], int]

_MARK = "0123456789"
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b'"': b'"', b"\\": b"\\"}
_PLAIN = re.compile(rb'[^"\\\x00-\x1f]+')
_IN_QUOTES = re.compile(rb'((?:[^"\\\x00-\x1f]|\\["\\nrt])*)(?:(\\)|(".*))?', re.DOTALL)


def grammar_with_hole(form: ToolFormat, hole: int, number: int) -> str:
    """The `hole` is a token that no model has. It comes `number` times, to say whose it is."""
    before, after = (form.arguments or JSON).write({FREE_INPUT: _MARK}).split(_MARK)
    return f"start: {literal(before)} {f'<[{hole}]> ' * number}{literal(after)}"


def raw_ending(form: ToolFormat) -> bytes:
    """What ends a string that is not escaped. Empty if the format escapes them."""
    named = form.arguments
    return (named.after_value or named.values.raw_quote).encode() if named else b""


def _takes(matcher: LLMatcher, tokens: Sequence[int]) -> bool:
    return not tokens or matcher.validate_tokens(list(tokens)) == len(tokens)


class RawInput:
    """Until its ending is whole, a token may belong to the text as well as to the ending."""

    def __init__(
        self, outer: LLMatcher, inner: LLMatcher, ending: bytes, spellings: Spellings
    ) -> None:
        self._outer, self._ending, self._spellings = outer, ending, spellings
        self._inner: LLMatcher | None = inner
        self._tail = b""
        self._closing: list[tuple[LLMatcher, bytes]] = []
        self._offer_ending()

    def allowed(self, allowed_by: Allowed) -> int:
        bits = allowed_by(self._inner) & self._spellings.text if self._inner else 0
        for matcher, _ in self._closing:
            bits |= allowed_by(matcher)
        return bits

    def consume(self, token: int) -> LLMatcher | None:
        """Returns the reply's matcher once the input is over."""
        text = self._spellings.tokens[token]
        self._closing = [
            (matcher, read + text)
            for matcher, read in self._closing
            if matcher.try_consume_tokens([token])
        ]
        self._tail = self._tail[-len(self._ending) :] + text
        if self._ending in self._tail:
            if whole := [each for each, read in self._closing if read.startswith(self._ending)]:
                return whole[0]
            message = f"a tool's input cannot hold {self._ending.decode()!r} in this model's format"
            raise RequestError(message, param="tools")
        if self._inner and not self._inner.try_consume_tokens([token]):
            self._inner = None
        self._offer_ending()
        return None

    def _offer_ending(self) -> None:
        if self._inner and self._inner.is_accepting():
            self._closing.append((self._outer.deep_copy(), b""))


class _Reading(NamedTuple):
    """Of text inside quotes, in tokens of one byte."""

    unescaped: list[int]
    ends_in_backslash: bool
    # From the closing quote on.
    rest: list[int]


class Spellings:
    """What a vocabulary's tokens mean inside a string."""

    def __init__(self, tokens: Sequence[bytes], special_ids: frozenset[int], end: int) -> None:
        self.tokens, self.end = tokens, end
        texts = {at: each for at, each in enumerate(tokens) if at not in special_ids and at != end}
        self._of_byte = {text[0]: token for token, text in texts.items() if len(text) == 1}
        self.text = _bits([at in texts for at in range(len(tokens))])
        self.plain = self.text & _bits([bool(_PLAIN.fullmatch(each)) for each in tokens])
        self.single_bytes = list(self._of_byte.values())
        self.touchy = [token for token, text in texts.items() if b'"' in text or b"\\" in text]
        self.escaped = [self._of_byte[c[0]] for c in _ESCAPES.values() if c[0] in self._of_byte]
        self.read = functools.cache(self._read)

    def _read(self, token: int, after_backslash: bool) -> _Reading | None:
        if not (found := _IN_QUOTES.fullmatch(b"\\" * after_backslash + self.tokens[token])):
            return None
        text, rest = re.sub(rb"\\(.)", lambda each: _ESCAPES[each[1]], found[1]), found[3] or b""
        if not self._of_byte.keys() >= set(text + rest):
            return None
        unescaped, closing = ([self._of_byte[byte] for byte in each] for each in (text, rest))
        return _Reading(unescaped, bool(found[2]), closing)


def _bits(flags: Sequence[bool]) -> int:
    return int("".join("01"[each] for each in reversed(flags)), 2)


@dataclass
class QuotedInput:
    outer: LLMatcher
    inner: LLMatcher
    spellings: Spellings
    after_backslash: bool = False

    def allowed(self, allowed_by: Allowed) -> int:
        spellings = self.spellings
        bits = 0 if self.after_backslash else allowed_by(self.inner) & spellings.plain
        # Where text is forced, llguidance offers one token, which may need an escape.
        for token in spellings.touchy + ([] if bits else spellings.single_bytes):
            if (reading := spellings.read(token, self.after_backslash)) and self._fits(reading):
                bits |= 1 << token
        return bits

    def consume(self, token: int) -> LLMatcher | None:
        """Returns the reply's matcher once the input is over."""
        if not self.after_backslash and self.spellings.plain >> token & 1:
            self.inner.consume_token(token)
            return None
        reading = self.spellings.read(token, self.after_backslash)
        assert reading is not None
        if reading.rest:
            self.outer.consume_tokens(reading.rest)
            return self.outer
        if reading.unescaped:
            self.inner.consume_tokens(reading.unescaped)
        self.after_backslash = reading.ends_in_backslash
        return None

    def _fits(self, reading: _Reading) -> bool:
        inner, text = self.inner, reading.unescaped
        if reading.rest:
            ends = _takes(inner, [*text, self.spellings.end]) if text else inner.is_accepting()
            return ends and _takes(self.outer, reading.rest)
        if reading.ends_in_backslash:
            return any(_takes(inner, [*text, each]) for each in self.spellings.escaped)
        return _takes(inner, text)
