"""Drafts a reply from texts that it is expected to write, such as those of a saved one."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from backends.text.tokenizer import Tokenizer

# The numbers of last tokens that are looked for. The longest that is found decides.
_ENDINGS = (2, 4, 8, 16, 32, 64)
# A shorter match may be chance, and gets a short draft.
_SURE_TOKENS = 8
_UNSURE_DRAFT = 8
_BYTES_PER_TOKEN = 8
# It is in no UTF-8 text.
_SEPARATOR = b"\xff"


class ExpectedReply:
    """Follows a reply through the texts by its bytes, since its tokens need not be the usual ones.

    What a model writes between the texts, such as the tags around a call, is not drafted.
    """

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str], prompt_length: int) -> None:
        self._tokenizer = tokenizer
        self._text = _SEPARATOR.join(text.encode(errors="replace") for text in texts)
        self._prompt_length = prompt_length

    def draft(self, tokens: array[int], limit: int) -> array[int]:
        length, end = self._match(tokens[max(self._prompt_length, len(tokens) - _ENDINGS[-1]) :])
        if not length:
            return array("i")
        if length < _SURE_TOKENS:
            limit = min(limit, _UNSURE_DRAFT)
        size = (limit + 1) * _BYTES_PER_TOKEN
        following = self._text[end : end + size].partition(_SEPARATOR)[0]
        draft = self._tokenizer.encode_piece(following.decode(errors="ignore"))
        if len(following) == size:
            # The last token may have been cut.
            draft.pop()
        return array("i", draft[:limit])

    def _match(self, written: array[int]) -> tuple[int, int]:
        """Return the longest of `_ENDINGS` that the texts have, and where it ends there."""
        longest = 0
        end = 0
        for length in _ENDINGS:
            ending = self._tokenizer.spell(written[-length:])
            start = self._text.find(ending)
            if start < 0:
                break
            longest = length
            end = start + len(ending)
        return longest, end
