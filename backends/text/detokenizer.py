"""Turns tokens into text one at a time, never splitting a character."""

from __future__ import annotations

import codecs
from collections.abc import Set

from backends.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, *, hidden: Set[int], starts_text: bool) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._drops_space = starts_text and tokenizer.pads_first_word
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.length = 0

    @property
    def is_in_character(self) -> bool:
        return bool(self._characters.getstate()[0])

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        spelling = self._tokenizer.token_bytes(token)
        if self._drops_space and token not in self._tokenizer.special_ids:
            spelling, self._drops_space = spelling.removeprefix(b" "), False
        text = self._characters.decode(spelling)
        self.length += len(text)
        return text

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._characters.decode(b"", final=True)
