"""Lets a reply with tool calls end in two ways that its grammar cannot describe.

A model may end with calls inside reasoning that it never closed. Reasoning is free text, tentative
calls included, and llguidance's lexer never goes back. So a second matcher checks those calls.

A model may also want to go on with text after its calls. A mask that left it only the end token or
another call would often get a call that it never meant. So it may stray: it may write any token,
and the reply ends at the first that leads to no call.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable

from llguidance import LLMatcher

from backends.chat.grammars.spellings import Spellings
from backends.chat.parsing.parser import ReplyParser
from backends.chat.parsing.shape import ReplyShape
from backends.chat.parsing.tentative import TentativeToolCalls
from backends.contract.output import Delta


def may_change_mask(parser: ReplyParser) -> bool:
    """Tell whether, after what a parser has read, a mask may be other than the grammar's."""
    return parser.is_between_calls or parser.tentative_calls is not None


class Endings:
    """Follows one sequence with a parser."""

    def __init__(
        self, shape: ReplyShape, new_matcher: Callable[[], LLMatcher], spellings: Spellings
    ) -> None:
        """`new_matcher` gives a matcher for a trigger and the calls after it."""
        self._parser = ReplyParser(shape)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._new_matcher = new_matcher
        self._spellings = spellings
        self._tentative_calls: TentativeToolCalls | None = None
        # None once the tentative calls have broken the grammar.
        self._matcher: LLMatcher | None = None
        self._checked_chunks = 0
        self.has_strayed = False

    @property
    def may_change_mask(self) -> bool:
        return self.has_strayed or may_change_mask(self._parser)

    @property
    def may_stray(self) -> bool:
        return self._parser.is_between_calls

    @property
    def may_end_in_reasoning(self) -> bool:
        if self._parser.undecided or self._parser.tentative_calls is None or self._matcher is None:
            return False
        return self._matcher.is_accepting()

    def consume(self, token: int) -> None:
        text = self._utf8.decode(self._spellings.tokens[token])
        self._parser.push(text, Delta())
        tentative_calls = self._parser.tentative_calls
        if tentative_calls is None:
            return
        if tentative_calls is not self._tentative_calls:
            self._tentative_calls = tentative_calls
            self._matcher = self._new_matcher()
            self._checked_chunks = 0
            self._check(tentative_calls.trigger)
        self._check("".join(tentative_calls.chunks[self._checked_chunks :]))
        self._checked_chunks = len(tentative_calls.chunks)

    def _check(self, text: str) -> None:
        tokens = self._spellings.one_for_each_byte(text.encode())
        if not text or self._matcher is None:
            return
        if tokens is None or self._matcher.try_consume_tokens(tokens) < len(tokens):
            self._matcher = None
