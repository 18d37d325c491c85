"""Speculative decoding: drafts tokens for a step to verify.

A draft is kept only where sampling picks the same token, so drafting can change the speed of a
reply and nothing else.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import Protocol

from scheduler.sequence import Sequence
from scheduler.step import Token

# Both are in tokens.
FIRST_DRAFT = 2
LONGEST_PAUSE = 32


class Drafter(Protocol):
    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        """Guess up to `limit` tokens that follow the sequence."""


class PromptLookup:
    """Guesses that the text goes on as it did where its last few tokens last occurred."""

    NGRAM_LENGTHS = (8, 4, 2)

    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        tokens = sequence.tokens
        token_bytes = tokens.tobytes()
        for length in self.NGRAM_LENGTHS:
            start = _find_earlier_ending(token_bytes, length, tokens.itemsize)
            if start is not None:
                following = start + length
                return tokens[following : following + limit]
        return array("i")


def _find_earlier_ending(token_bytes: bytes, length: int, token_size: int) -> int | None:
    """Return the index at which the last `length` tokens occurred before, if they did."""
    # Searching bytes runs at native speed, but may also match across the edges of tokens.
    ending = token_bytes[-length * token_size :]
    search_end = len(token_bytes) - token_size
    while (start := token_bytes.rfind(ending, 0, search_end)) >= 0:
        if start % token_size == 0:
            return start // token_size
        search_end = start + len(ending) - 1
    return None


class Speculation:
    """A drafter, and the limits on how much it drafts."""

    def __init__(self, drafter: Drafter, cheap_rows: int) -> None:
        """Up to `cheap_rows` rows, a step is bound by reading weights, so rows cost little."""
        self.drafter = drafter
        self._cheap_rows = cheap_rows

    def allowance(self, row_counts: Collection[int]) -> int:
        """Return how many tokens each sequence may draft in a step with these row counts."""
        spare_rows = max(0, self._cheap_rows - sum(row_counts))
        return spare_rows // max(len(row_counts), 1)

    def limit(self, sequence: Sequence) -> int:
        """Return how many tokens are worth drafting for this sequence."""
        generated = sequence.generated
        if not sequence.is_unconstrained or generated == 0 or generated < sequence.draft_after:
            return 0
        # The step samples one token beyond the draft.
        room = sequence.max_tokens - generated - 1
        return min(sequence.draft_limit or FIRST_DRAFT, room)


def count_accepted(draft: array[int], sampled: list[Token]) -> int:
    """Count the leading drafted tokens that sampling picked too."""
    for index, token_id in enumerate(draft):
        if token_id != sampled[index].id:
            return index
    return len(draft)


def adapt_draft_length(sequence: Sequence, drafted: int, accepted: int) -> None:
    """Draft more after a full success, and pause for ever longer after failures."""
    sequence.draft_limit = 2 * drafted if accepted == drafted else accepted + 1
    sequence.draft_misses = 0 if accepted else sequence.draft_misses + 1
    pause = min(2**sequence.draft_misses - 1, LONGEST_PAUSE)
    sequence.draft_after = sequence.generated + pause
