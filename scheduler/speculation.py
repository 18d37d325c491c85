"""Speculative decoding: guesses tokens for the next step to verify.

A draft is kept only where sampling picks the same token, so drafting can change the speed of a
reply and nothing else.
"""

from __future__ import annotations

import logging
import time
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

from scheduler.acceptance import Acceptance
from scheduler.cache.coordinator import Cache
from scheduler.draft_passes import run_passes
from scheduler.draft_plan import Offer, plan_drafts
from scheduler.guide import DraftWanted
from scheduler.sequence import Match, Sequence
from scheduler.step import Drafter, Token
from scheduler.step_costs import MOST_ROWS, StepCosts

log = logging.getLogger("tidemill.engine")

# With more, looking for drafts would itself take a noticeable part of a GPU's step.
MOST_SEQUENCES = MOST_ROWS // 2
_LONGEST_DRAFT = 31
# Such a step is about as quick for each row as a prompt's, and a wrong token wastes little.
_LONGEST_EXPECTED = 47
_MOST_PASSES = 7
# A draft grows while its masks have taken less than this share of a step, or than the least time.
MASKS_SHARE = 0.05
_LEAST_MASK_SECONDS = 0.001


class Lookup(Protocol):
    def find(self, sequence: Sequence, limit: int) -> Match:
        """Find up to `limit` tokens that followed the sequence's last ones somewhere."""

    def remember(self, sequence: Sequence) -> None:
        """Take note of a finished reply."""


class Speculation:
    """Guesses by lookup, or with a `drafter`, whichever promises more and as far as it pays."""

    def __init__(self, lookup: Lookup, drafter: Drafter | None = None) -> None:
        self.costs = StepCosts()
        self._lookup = lookup
        self._drafter = drafter
        self._acceptance: defaultdict[Sequence, Acceptance] = defaultdict(Acceptance)

    def guess(
        self, sequences: list[Sequence], decodes: int, cache: Cache
    ) -> dict[Sequence, Exception]:
        """Set each sequence's `guess`, for a step of `decodes` sequences. Return any errors."""
        errors = {}
        offers = {}
        for sequence in sequences:
            try:
                if sequence.expected:
                    room = min(_tokens_left(sequence), cache.room_for_drafts(sequence))
                    limit = max(0, min(room, _LONGEST_EXPECTED))
                    sequence.guess = sequence.expected(sequence.tokens, limit)
                else:
                    offers[sequence] = self._offer(sequence, cache)
            except Exception as error:
                log.exception("Looking for a draft failed; its sequence ends with an error")
                errors[sequence] = error

        plan = plan_drafts(offers, decodes, self.costs)
        for sequence, length in plan.by_lookup.items():
            sequence.guess = self._acceptance[sequence].match.draft[:length]
        if self._drafter and plan.by_drafter:
            try:
                self._draft(self._drafter, plan.by_drafter, cache)
            except Exception as error:
                log.exception("Drafting failed; its sequences end with an error")
                errors |= dict.fromkeys(plan.by_drafter, error)
        return errors

    def note_finished(self, sequence: Sequence, *, has_failed: bool) -> None:
        self._acceptance.pop(sequence, None)
        if sequence.generated and not has_failed:
            self._lookup.remember(sequence)

    def _offer(self, sequence: Sequence, cache: Cache) -> Offer:
        acceptance = self._acceptance[sequence]
        acceptance.move_on(sequence.tokens)
        limit = min(_longest_draft(sequence), cache.room_for_drafts(sequence))
        if limit <= 0:
            return Offer([], [])
        acceptance.match = self._lookup.find(sequence, limit)
        passes = min(limit, _MOST_PASSES) if self._drafter else 0
        return Offer(acceptance.match_chances(), acceptance.drafter_chances(passes))

    def _draft(self, drafter: Drafter, lengths: Mapping[Sequence, int], cache: Cache) -> None:
        started = time.perf_counter()
        drafts = run_passes(drafter, cache, lengths)
        if drafts:
            passes = max(map(len, drafts.values()))
            self.costs.note_pass((time.perf_counter() - started) / passes)
        for sequence, draft in drafts.items():
            sequence.guess = draft
            self._acceptance[sequence].drafted = draft


def wanted_of_guide(sequence: Sequence, decodes: int, step_seconds: float) -> DraftWanted:
    """Return what a sequence's guide may draft: the guess, and any tokens that it forces."""
    even_share = MOST_ROWS // decodes - 1
    most_tokens = max(len(sequence.guess), min(even_share, _longest_draft(sequence)))
    seconds = max(MASKS_SHARE * step_seconds, _LEAST_MASK_SECONDS)
    return DraftWanted(sequence.guess, most_tokens, seconds)


def _longest_draft(sequence: Sequence) -> int:
    return min(_tokens_left(sequence), _LONGEST_DRAFT)


def _tokens_left(sequence: Sequence) -> int:
    # The step samples one token more.
    return sequence.max_tokens - sequence.generated - 1


def count_accepted(draft: array[int], sampled: list[Token]) -> int:
    """Count the leading drafted tokens that sampling picked too."""
    for index, token_id in enumerate(draft):
        if token_id != sampled[index].id:
            return index
    return len(draft)
