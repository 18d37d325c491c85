"""Turns tokens into text one at a time, never splitting a character."""

from __future__ import annotations

import codecs
from collections.abc import Set

from backends.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one sequence. The `hidden` tokens give no text."""

    def __init__(self, tokenizer: Tokenizer, *, hidden: Set[int], starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._drops_space = starts_text and tokenizer.pads_first_word
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.length = 0

    @property
    def is_in_character(self) -> bool:
        """Whether the tokens so far end inside a UTF-8 character."""
        return bool(self._utf8.getstate()[0])

    def push(self, token: int) -> str:
        """Return the characters that a token completes."""
        if token in self._hidden:
            return ""
        spelling = self._tokenizer.token_bytes(token)
        if self._drops_space and token not in self._tokenizer.special_ids:
            spelling = spelling.removeprefix(b" ")
            self._drops_space = False
        text = self._utf8.decode(spelling)
        self.length += len(text)
        return text

    def flush(self) -> str:
        """Return U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
