"""Holds a tool's one string argument to a grammar of its own.

That grammar cannot be part of the reply's: the string may be escaped, and llguidance's lexer never
goes back. So the reply's grammar has a hole there, and a second matcher reads the unescaped text.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import regex
from llguidance import LLMatcher

from backends.chat.formats.notation import Notation, Tags
from backends.chat.formats.patterns import escaped
from backends.chat.formats.tool_format import ToolFormat
from backends.chat.grammars.escapes import USUALLY_ESCAPED, Ranges
from backends.chat.grammars.lark import literal
from backends.chat.grammars.spellings import InQuotes, Spellings, meanings_of
from backends.chat.parsing.tag_reader import tag_patterns
from backends.contract.errors import RequestError
from backends.contract.request import FREE_INPUT

# The tokens that a matcher allows, one bit for each.
Allowed: TypeAlias = Callable[[LLMatcher], int]

_MARK = "0123456789"
# Longer than any format's ending.
_TAIL_BYTES = 256


def rule_with_hole(tool_format: ToolFormat, hole: int, number: int) -> str:
    """Return the rule for a tool's arguments, with a hole in the place of its input.

    `hole` is a token that no model has. It comes `number` times, to say which tool's it is.
    """
    before, after = tool_format.arguments.write({FREE_INPUT: _MARK}).split(_MARK)
    holes = f"<[{hole}]> " * number
    return f"{literal(before)} {holes}{literal(after)}"


class RawEnding(NamedTuple):
    """The text that ends a string which is not escaped."""

    text: bytes
    # All that would end it for the parser.
    any_spelling: regex.Pattern[str]


def raw_ending(tool_format: ToolFormat) -> RawEnding | None:
    """Return what ends an input in a format, or None if the format escapes strings."""
    arguments = tool_format.arguments
    if isinstance(arguments, Tags):
        value_end = tag_patterns(tool_format, len(FREE_INPUT), are_all_named=True).value_end
        return RawEnding((arguments.after_value + arguments.close).encode(), value_end)
    if isinstance(arguments, Notation) and arguments.raw_quote:
        quote = arguments.raw_quote
        return RawEnding(quote.encode(), regex.compile(escaped(quote)))
    return None


def _takes(matcher: LLMatcher, tokens: Sequence[int]) -> bool:
    return not tokens or matcher.validate_tokens(list(tokens)) == len(tokens)


class RawInput:
    """A sequence's state inside an input that is not escaped.

    `inner` matches the input, and `outer` the reply. Until the ending is whole, a token may belong
    to the text as well as to the ending, so both readings are followed.
    """

    def __init__(
        self, outer: LLMatcher, inner: LLMatcher, ending: RawEnding, spellings: Spellings
    ) -> None:
        self._outer = outer
        self._ending = ending
        self._spellings = spellings
        self._inner: LLMatcher | None = inner
        self._tail = b""
        # A copy of `outer` for each place where the input may have ended, with the bytes since.
        self._closing: list[tuple[LLMatcher, bytes]] = []
        self._offer_ending()

    def deep_copy(self) -> RawInput:
        twin = copy.copy(self)
        twin._inner = self._inner.deep_copy() if self._inner else None
        twin._closing = [(matcher.deep_copy(), read) for matcher, read in self._closing]
        return twin

    def allowed(self, allowed_by: Allowed) -> int:
        bits = allowed_by(self._inner) & self._spellings.text if self._inner else 0
        for matcher, _ in self._closing:
            bits |= allowed_by(matcher)
        return bits

    def consume(self, token: int) -> LLMatcher | None:
        """Take a token. Return the reply's matcher once the input is over."""
        text = self._spellings.tokens[token]
        self._closing = [
            (matcher, read + text)
            for matcher, read in self._closing
            if matcher.try_consume_tokens([token])
        ]
        for matcher, read in self._closing:
            if read.startswith(self._ending.text):
                return matcher
        self._tail = self._tail[-_TAIL_BYTES:] + text
        self._refuse_other_endings()
        if self._inner and not self._inner.try_consume_tokens([token]):
            self._inner = None
        self._offer_ending()
        return None

    def _refuse_other_endings(self) -> None:
        # The mark stands for more text, so that the tail's end is not taken for the reply's.
        tail = self._tail.decode(errors="replace") + _MARK
        for match in self._ending.any_spelling.finditer(tail, overlapped=True):
            if match.groupdict().get("key") in (None, FREE_INPUT):
                message = f"a tool's input cannot hold {match[0]!r} in this model's format"
                raise RequestError(message, param="tools")

    def _offer_ending(self) -> None:
        if self._inner and self._inner.is_accepting():
            self._closing.append((self._outer.deep_copy(), b""))


@dataclass
class QuotedInput:
    """A sequence's state inside an input that stands in quotes, with JSON's escapes."""

    outer: LLMatcher
    inner: LLMatcher
    spellings: Spellings
    # The start of an escape that the next token goes on with.
    unfinished: bytes = b""

    def deep_copy(self) -> QuotedInput:
        return replace(self, outer=self.outer.deep_copy(), inner=self.inner.deep_copy())

    def allowed(self, allowed_by: Allowed) -> int:
        spellings = self.spellings
        bits = 0 if self.unfinished else allowed_by(self.inner) & spellings.plain
        candidates = spellings.with_quote_or_backslash
        if not bits:
            # Where text is forced, llguidance offers one token, which may need an escape.
            candidates = candidates + spellings.single_bytes
        for token in candidates:
            reading = spellings.read(token, self.unfinished)
            if reading and self._fits(reading):
                bits |= 1 << token
        return bits

    def consume(self, token: int) -> LLMatcher | None:
        """Take a token. Return the reply's matcher once the input is over."""
        if not self.unfinished and (self.spellings.plain >> token) & 1:
            self.inner.consume_token(token)
            return None
        reading = self.spellings.read(token, self.unfinished)
        assert reading is not None
        if reading.rest:
            self.outer.consume_tokens(reading.rest)
            return self.outer
        if reading.unescaped:
            self.inner.consume_tokens(reading.unescaped)
        self.unfinished = reading.unfinished
        return None

    def _fits(self, reading: InQuotes) -> bool:
        inner = self.inner
        text = reading.unescaped
        if reading.rest:
            ends = _takes(inner, [*text, self.spellings.end]) if text else inner.is_accepting()
            return ends and _takes(self.outer, reading.rest)
        if not _takes(inner, text):
            return False
        if not reading.unfinished:
            return True
        # As in `Quoting`, no escape starts where all that may come is never escaped.
        is_of_use = bool(self.unfinished) or self._takes_any(text, USUALLY_ESCAPED)
        return is_of_use and self._takes_any(text, meanings_of(reading.unfinished))

    def _takes_any(self, text: list[int], ranges: Ranges) -> bool:
        return any(self._takes_one_of(text, first, last) for first, last in ranges)

    def _takes_one_of(self, text: list[int], first: int, last: int) -> bool:
        """Tell whether some character from `first` to `last` may follow the text."""
        while first <= last:
            encoded = chr(first).encode()
            tokens = self.spellings.one_for_each_byte(encoded)
            taken = self.inner.validate_tokens(text + tokens) - len(text) if tokens else 0
            if taken == len(encoded):
                return True
            # Skip all that share the bytes up to the refused one. Each later byte holds six bits.
            alike = 64 ** (len(encoded) - taken - 1)
            first = (first // alike + 1) * alike
        return False
