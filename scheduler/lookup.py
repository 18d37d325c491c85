"""Drafts by lookup: guesses that a text goes on as it did where its last tokens came before."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from cachetools import LRUCache

from scheduler.sequence import Match, Sequence

# The numbers of last tokens that are looked for. The longest that is found decides.
NGRAM_LENGTHS = (2, 4, 8, 16, 32)

_TOKEN_BYTES = array("i").itemsize
# No token has this id, so no match reaches from one reply into the next.
_SEPARATOR = -1
# With these, the first tokens of a reply can be found too.
_TOKENS_BEFORE_A_REPLY = 4
_TOKENS_OF_A_SALT = 32768
_MOST_SALTS = 64


class EarlierReplies:
    """The latest replies of each salt, and so of each key. No lookup sees another salt's."""

    def __init__(self) -> None:
        self._by_salt: LRUCache[bytes, bytes] = LRUCache(_MOST_SALTS)

    def add(self, sequence: Sequence) -> None:
        start = max(0, sequence.prompt_length - _TOKENS_BEFORE_A_REPLY)
        reply = sequence.tokens[start:]
        reply.append(_SEPARATOR)
        replies = self._by_salt.get(sequence.salt, b"") + reply.tobytes()
        self._by_salt[sequence.salt] = replies[-_TOKENS_OF_A_SALT * _TOKEN_BYTES :]

    def find(self, sequence: Sequence, limit: int) -> Match:
        replies = self._by_salt.get(sequence.salt, b"")
        length, draft = _find_in(replies, sequence.tokens, limit)
        if _SEPARATOR in draft:
            del draft[draft.index(_SEPARATOR) :]
        return Match(length, draft)


class PromptLookup:
    """Looks in a sequence's own tokens, in its `lookup`, and in any earlier `replies`."""

    def __init__(self, replies: EarlierReplies | None = None) -> None:
        self._replies = replies

    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        tokens = sequence.tokens
        matches = [_find_in(tokens.tobytes(), tokens, limit)]
        if sequence.lookup:
            matches.append(sequence.lookup(tokens, limit))
        if self._replies:
            matches.append(self._replies.find(sequence, limit))
        with_drafts = [match for match in matches if match.draft]
        return max(with_drafts or matches, key=lambda match: match.length).draft


def _find_in(token_bytes: bytes, tokens: array[int], limit: int) -> Match:
    endings = (tokens[-length:].tobytes() for length in ngram_lengths(tokens))
    length, end = find_longest(token_bytes, endings, _TOKEN_BYTES)
    draft = array("i")
    if length:
        draft.frombytes(token_bytes[end : end + limit * _TOKEN_BYTES])
    return Match(length, draft)


def ngram_lengths(tokens: array[int]) -> list[int]:
    return [length for length in NGRAM_LENGTHS if length <= len(tokens)]


def find_longest(text: bytes, endings: Iterable[bytes], unit: int = 1) -> tuple[int, int]:
    """Find the longest ending that a text has, with something after it.

    There is an ending for each of `NGRAM_LENGTHS`. Return that length and where the ending last
    ends, which is a multiple of `unit`. The length is 0 if the text has none of them.
    """
    longest = 0
    end = len(text) - unit
    for length, ending in zip(NGRAM_LENGTHS, endings, strict=False):
        # A longer ending holds the shorter ones, so all searches together read the text once.
        start = text.rfind(ending, 0, end)
        while start > 0 and start % unit:
            start = text.rfind(ending, 0, start + len(ending) - 1)
        if start < 0:
            break
        longest = length
        end = start + len(ending)
    return longest, end
