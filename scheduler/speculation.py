"""Drafts tokens for a step to verify. A draft is kept only where sampling picks the same token,
so drafting can change the speed of a reply and nothing else."""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import Protocol

from scheduler.sequence import Sequence
from scheduler.step import Token

FIRST_DRAFT = 2
LONGEST_REST = 32


class Drafter(Protocol):
    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        """Up to `limit` tokens that may follow."""


class PromptLookup:
    """Guesses that the text goes on as it did where its last few tokens last occurred."""

    LENGTHS = (8, 4, 2)

    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        tokens = sequence.tokens
        text, width = tokens.tobytes(), tokens.itemsize
        for length in self.LENGTHS:
            ending, end = text[-length * width :], len(text) - width
            while (start := text.rfind(ending, 0, end)) >= 0:
                if start % width == 0:
                    following = start // width + length
                    return tokens[following : following + limit]
                end = start + len(ending) - 1
        return array("i")


class Speculation:
    def __init__(self, drafter: Drafter, cheap_rows: int) -> None:
        """Up to `cheap_rows` rows, a step is bound by reading weights, so rows cost little."""
        self.drafter, self._cheap_rows = drafter, cheap_rows

    def allowance(self, counts: Collection[int]) -> int:
        """How many tokens each sequence may draft in a step with these row counts."""
        return max(0, self._cheap_rows - sum(counts)) // max(len(counts), 1)

    def limit(self, sequence: Sequence) -> int:
        generated = sequence.generated
        if not (sequence.may_speculate and generated) or generated < sequence.draft_after:
            return 0
        return min(sequence.draft_limit or FIRST_DRAFT, sequence.max_tokens - generated - 1)


def count_accepted(draft: array[int], sampled: list[Token]) -> int:
    return next((at for at, guess in enumerate(draft) if guess != sampled[at].id), len(draft))


def learn(sequence: Sequence, drafted: int, accepted: int) -> None:
    """Draft more after a full success, and rest for ever longer after failures."""
    sequence.draft_limit = 2 * drafted if accepted == drafted else accepted + 1
    sequence.draft_misses = 0 if accepted else sequence.draft_misses + 1
    rest = min(2**sequence.draft_misses - 1, LONGEST_REST)
    sequence.draft_after = sequence.generated + rest
