"""Drafts text that a reply copies from its prompt into a JSON string.

There its line breaks and quotes are escaped, so its tokens are not the prompt's.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Sequence

from backends.text.tokenizer import Tokenizer
from scheduler.lookup import find_longest, ngram_lengths
from scheduler.sequence import Match

# More than most tokens have. Encoding takes time on the engine thread, so the text is kept short.
_BYTES_PER_TOKEN = 8


class EscapedPrompt:
    """A prompt's text, as it would stand between JSON's quotes."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        text = tokenizer.spell(prompt).decode(errors="replace")
        self._escaped = json.dumps(text, ensure_ascii=False).encode()

    def find(self, tokens: array[int], limit: int) -> Match:
        """Return the tokens of the text that follows the last of `tokens` there."""
        endings = (self._tokenizer.spell(tokens[-length:]) for length in ngram_lengths(tokens))
        length, end = find_longest(self._escaped, endings)
        if not length:
            return Match(0, array("i"))
        following = self._escaped[end : end + (limit + 1) * _BYTES_PER_TOKEN]
        draft = self._tokenizer.encode_piece(following.decode(errors="ignore"))
        # The last token may have been cut.
        return Match(length, array("i", draft[:-1][:limit]))
