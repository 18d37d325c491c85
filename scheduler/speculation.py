"""Speculative decoding: drafts tokens for a step to verify.

A draft is kept only where sampling picks the same token, so drafting can change the speed of a
reply and nothing else.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

from scheduler.guide import DraftWanted
from scheduler.sequence import Sequence
from scheduler.step import Token

if TYPE_CHECKING:
    from scheduler.lookup import EarlierReplies

# Both are in tokens.
FIRST_DRAFT = 2
LONGEST_PAUSE = 32
# A draft grows while its masks have taken less than this share of a step, or than the least time.
MASKS_SHARE = 0.05
_LEAST_MASK_SECONDS = 0.001


class Drafter(Protocol):
    def propose(self, sequence: Sequence, limit: int) -> array[int]:
        """Guess up to `limit` tokens that follow the sequence."""


class Speculation:
    """A drafter, and the limits on how much it drafts."""

    def __init__(
        self, drafter: Drafter, cheap_rows: int, replies: EarlierReplies | None = None
    ) -> None:
        """Up to `cheap_rows` rows, a step is bound by reading weights, so rows cost little.

        Finished sequences are added to `replies`, for a drafter that looks there.
        """
        self._drafter = drafter
        self._replies = replies
        self._cheap_rows = cheap_rows

    def allowance(self, row_counts: Collection[int]) -> int:
        """Return how many tokens each sequence may draft in a step with these row counts."""
        spare_rows = max(0, self._cheap_rows - sum(row_counts))
        return spare_rows // max(len(row_counts), 1)

    def draft(self, sequence: Sequence, most_tokens: int) -> array[int]:
        """Return the tokens that the step should verify for a sequence."""
        most_tokens = min(most_tokens, _room_in_reply(sequence))
        if sequence.guide:
            return sequence.guide.draft()[:most_tokens]
        return self._guess(sequence, most_tokens)

    def wanted_of_guide(
        self, sequence: Sequence, most_tokens: int, step_seconds: float
    ) -> DraftWanted:
        """Return what a sequence's guide should draft for the next step."""
        most_tokens = min(most_tokens, _room_in_reply(sequence))
        seconds = max(MASKS_SHARE * step_seconds, _LEAST_MASK_SECONDS)
        return DraftWanted(self._guess(sequence, most_tokens), most_tokens, seconds)

    def note_finished(self, sequence: Sequence) -> None:
        if self._replies and sequence.generated:
            self._replies.add(sequence)

    def _guess(self, sequence: Sequence, most_tokens: int) -> array[int]:
        """Ask the drafter for as many tokens as its past success makes worth verifying."""
        is_pausing = sequence.generated < sequence.draft_after
        if not most_tokens or is_pausing:
            return array("i")
        limit = min(sequence.draft_limit or FIRST_DRAFT, most_tokens)
        return self._drafter.propose(sequence, limit)


def _room_in_reply(sequence: Sequence) -> int:
    """Return how many tokens a draft may have. The step samples one more."""
    if not sequence.generated:
        return 0
    return max(0, sequence.max_tokens - sequence.generated - 1)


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
