"""Drafts by lookup: guesses that a text goes on as it did where its last tokens came before."""

from __future__ import annotations

from array import array

from cachetools import LRUCache

from scheduler.sequence import Match, Sequence

# The numbers of last tokens that are looked for. The longest that is found decides.
_NGRAM_LENGTHS = (2, 4, 8, 16, 32)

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
    """Looks in a sequence's own tokens, in its `lookup`, and perhaps in earlier replies."""

    def __init__(self, *, remembers_replies: bool = False) -> None:
        self._replies = EarlierReplies() if remembers_replies else None

    def remember(self, sequence: Sequence) -> None:
        if self._replies:
            self._replies.add(sequence)

    def find(self, sequence: Sequence, limit: int) -> Match:
        tokens = sequence.tokens
        matches = [_find_in(tokens.tobytes(), tokens, limit)]
        if sequence.lookup:
            matches.append(sequence.lookup(tokens, limit))
        if self._replies:
            matches.append(self._replies.find(sequence, limit))
        with_drafts = [match for match in matches if match.draft]
        return max(with_drafts or matches, key=lambda match: match.length)


def ngram_lengths(tokens: array[int]) -> list[int]:
    """Return the numbers of last tokens to look for, the smallest first."""
    return [length for length in _NGRAM_LENGTHS if length <= len(tokens)]


def _find_in(token_bytes: bytes, tokens: array[int], limit: int) -> Match:
    """Find the longest ending of `tokens` that comes before the last token of `token_bytes`."""
    longest = 0
    end = len(token_bytes) - _TOKEN_BYTES
    for length in ngram_lengths(tokens):
        ending = tokens[-length:].tobytes()
        # A longer ending holds the shorter ones, so it cannot end after their latest match.
        start = token_bytes.rfind(ending, 0, end)
        # Searching bytes runs at native speed, but may also match across the edges of tokens.
        while start > 0 and start % _TOKEN_BYTES:
            start = token_bytes.rfind(ending, 0, start + len(ending) - 1)
        if start < 0:
            break
        longest = length
        end = start + len(ending)
    following = token_bytes[end : end + limit * _TOKEN_BYTES] if longest else b""
    return Match(longest, array("i", following))
