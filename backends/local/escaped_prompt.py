"""Drafts text that a reply copies from its prompt into a JSON string.

There its line breaks and quotes are escaped, so its tokens are not the prompt's.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Sequence

from backends.text.tokenizer import Tokenizer
from scheduler.lookup import ngram_lengths
from scheduler.sequence import Match

# `find` runs on the engine thread, so both the text that it searches and the text that it encodes
# are bounded. Most tokens have fewer bytes than this.
_MOST_BYTES = 1 << 19
_BYTES_PER_TOKEN = 8


class EscapedPrompt:
    """The end of a prompt's text, written as a JSON string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        text = tokenizer.spell(prompt)[-_MOST_BYTES:].decode(errors="replace")
        escaped = json.dumps(text, ensure_ascii=False).encode()[-_MOST_BYTES:]
        # The latest match is wanted. `find` takes linear time on any text, and `rfind` does not.
        self._backwards = escaped[::-1]

    def find(self, tokens: array[int], limit: int) -> Match:
        """Find the last of `tokens` in the text, and return the tokens of what follows there."""
        longest = 0
        # The number of bytes after the match.
        rest = 1
        for length in ngram_lengths(tokens):
            ending = self._tokenizer.spell(tokens[-length:])
            found = self._backwards.find(ending[::-1], rest)
            if found < 0:
                break
            longest = length
            rest = found
        if not longest:
            return Match(0, array("i"))
        size = min(rest, (limit + 1) * _BYTES_PER_TOKEN)
        following = self._backwards[rest - size : rest][::-1]
        draft = self._tokenizer.encode_piece(following.decode(errors="ignore"))
        # The last token may have been cut.
        return Match(longest, array("i", draft[:-1][:limit]))
