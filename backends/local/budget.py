"""Ends a thought that has used up its tokens, by allowing only those that close it."""

from __future__ import annotations

from collections import deque

import numpy as np

from backends.chat.grammars.masks import Bits
from backends.chat.parsing.parser import ReplyParser
from backends.text.tokenizer import Tokenizer


class ThinkingBudget:
    def __init__(self, tokens: int, close: str, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokens, self._words = tokens, -(-vocabulary // 32)
        # After a line break, as in a reply, no tokenizer puts a space before it.
        lead = tokenizer.encode("\n", add_special_tokens=False)
        closing = tokenizer.encode("\n" + close, add_special_tokens=False)[len(lead) :]
        if tokenizer.spell(closing) != close.encode():
            closing = tokenizer.encode(close, add_special_tokens=False)
        # What is left to write, by how much of it the model has written on its own.
        self._rest = {
            tokenizer.spell(closing[:count]): closing[count:] for count in range(len(closing))
        }
        self._forced: deque[int] = deque()

    def advance(self, parser: ReplyParser, used: int, *, is_in_character: bool) -> None:
        """Call before the first token, and after each."""
        if self._forced:
            self._forced.popleft()
        elif parser.is_reasoning and used >= self._tokens and not is_in_character:
            self._forced.extend(self._rest.get(parser.undecided.encode(), self._rest[b""]))

    def allowed(self) -> Bits | None:
        if not self._forced:
            return None
        bits = np.zeros(self._words, np.uint32)
        bits[self._forced[0] // 32] = 1 << self._forced[0] % 32
        return bits.view(np.int32)
