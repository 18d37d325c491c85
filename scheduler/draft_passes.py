"""Runs a drafter between two steps: pass after pass, each with one token of every sequence."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from scheduler.cache.coordinator import Cache
from scheduler.sequence import Sequence
from scheduler.step import Drafter, Slice


@dataclass
class _Draft:
    sequence: Sequence
    length: int
    # For recurrent layers: the slot that the next pass reads, and the one that all passes write.
    slots: tuple[int, int] | None = None

    def next_slice(self) -> Slice:
        sequence = self.sequence
        end = len(sequence.tokens)
        start = end - 1
        return Slice(
            tokens=sequence.tokens,
            prompt_length=sequence.prompt_length,
            start=start,
            end=end,
            logits_from=start,
            logits_end=end,
            sample_from=start,
            block_tables=sequence.block_tables,
            context=sequence.context,
            states=((start, self.slots[0]), (end, self.slots[1])) if self.slots else (),
        )

    def append(self, token: int) -> None:
        self.sequence.tokens.append(token)
        self.sequence.drafted += 1
        if self.slots:
            self.slots = (self.slots[1], self.slots[1])


def run_passes(
    drafter: Drafter, cache: Cache, lengths: Mapping[Sequence, int]
) -> dict[Sequence, array[int]]:
    """Draft up to so many tokens for each sequence, as far as the cache has room.

    The drafter writes only positions that the next step computes again, and a spare slot.
    """
    drafts = []
    with ExitStack() as borrowed:
        for sequence, wanted in lengths.items():
            length = min(wanted, cache.room_for_drafts(sequence))
            if length <= 0:
                continue
            cache.reserve(sequence, len(sequence.tokens) + length)
            draft = _Draft(sequence, length)
            if cache.recurrent:
                spare = borrowed.enter_context(cache.recurrent.spare_slot())
                draft.slots = (cache.recurrent.current_slot(sequence), spare)
            borrowed.callback(sequence.take_draft)
            drafts.append(draft)

        while unfinished := [draft for draft in drafts if draft.sequence.drafted < draft.length]:
            tokens = drafter.draft([draft.next_slice() for draft in unfinished])
            for draft, token in zip(unfinished, tokens, strict=True):
                draft.append(token)
        return {draft.sequence: draft.sequence.take_draft() for draft in drafts}
