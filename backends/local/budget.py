"""Ends reasoning that has used up its tokens, by allowing only those that close it."""

from __future__ import annotations

from collections import deque

import numpy as np

from backends.chat.grammars.masks import Bits
from backends.chat.parsing.parser import ReplyParser
from backends.text.tokenizer import Tokenizer
from scheduler.arithmetic import ceil_div

_BITS_PER_WORD = 32


class ThinkingBudget:
    """Forces the tokens of `closing_tag` once the reasoning has used `tokens`."""

    def __init__(
        self, tokens: int, closing_tag: str, tokenizer: Tokenizer, vocabulary: int
    ) -> None:
        self._tokens = tokens
        self._mask_words = ceil_div(vocabulary, _BITS_PER_WORD)
        closing = tokenizer.encode_piece(closing_tag)
        # The tokens left to write, by the part of the tag that the model has written on its own.
        self._rest_after = {
            tokenizer.spell(closing[:count]): closing[count:] for count in range(len(closing))
        }
        self._forced: deque[int] = deque()

    @property
    def is_forcing(self) -> bool:
        return bool(self._forced)

    def advance(self, parser: ReplyParser, used: int, *, is_in_character: bool) -> None:
        """Decide about the next token. This is due before the first one, and after each."""
        if self._forced:
            self._forced.popleft()
        elif parser.is_reasoning and used >= self._tokens and not is_in_character:
            whole_tag = self._rest_after[b""]
            self._forced.extend(self._rest_after.get(parser.undecided.encode(), whole_tag))

    def allowed(self) -> Bits | None:
        """Return the mask of the one forced token, or None if the model is free."""
        if not self._forced:
            return None
        word, bit = divmod(self._forced[0], _BITS_PER_WORD)
        bits = np.zeros(self._mask_words, np.uint32)
        bits[word] = 1 << bit
        return bits.view(np.int32)
