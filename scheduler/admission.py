"""Chooses which waiting sequences start, and which running ones make room for them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from scheduler.cache.coordinator import Cache, Prefix
from scheduler.cache.paged import PagedManager
from scheduler.running import RunningSet
from scheduler.sequence import Sequence
from scheduler.waiting import WaitingQueue

# Looking a prompt up in the cache takes time, so a step considers only this many clients.
_LOOK_AHEAD = 32


@dataclass(frozen=True, slots=True)
class Candidate:
    """A waiting sequence, with what it would cost to start."""

    sequence: Sequence
    prefix: Prefix
    uncomputed: int
    # For the whole prompt, or its first chunks would be computed only to be preempted.
    blocks_needed: dict[PagedManager, int]


@dataclass(frozen=True, slots=True)
class Admission:
    """The order of admission: the client with the fewest running sequences goes first."""

    cache: Cache
    running: RunningSet
    waiting: WaitingQueue
    batch_slots: int

    def next_to_start(self, most_tokens: int | None = None) -> Candidate | None:
        """Return the next sequence that fits, and has at most `most_tokens` to compute."""
        free_slots = self.batch_slots - len(self.running)
        if free_slots <= 0:
            return None
        spare = {group: group.spare_blocks(self.running) for group in self.cache.paged}
        has_passed_one = False
        for candidate in self._candidates():
            fits = all(candidate.blocks_needed[group] <= spare[group] for group in spare)
            if not fits:
                # Blocks are saved up for a client with nothing running, or it might never start.
                if not self.running.count_of(candidate.sequence.share_id):
                    return None
            elif most_tokens is None or candidate.uncomputed <= most_tokens:
                return candidate
            elif not has_passed_one:
                # The first in line keeps its room, or whoever was preempted for it would return.
                if free_slots == 1:
                    return None
                for group in spare:
                    spare[group] -= candidate.blocks_needed[group]
                has_passed_one = True
        return None

    def victims(self) -> list[Sequence]:
        """Return the running sequences that hold what is due to the next waiting one."""
        if not self.running.has_preemptible:
            return []
        candidate = next(self._candidates(), None)
        if candidate is None:
            return []
        share_id = candidate.sequence.share_id
        for_batch_slot = []
        if len(self.running) >= self.batch_slots:
            victim = self.running.victim_for_batch_slot(share_id)
            if victim is None:
                return []
            for_batch_slot = [victim]
        for group, needed in candidate.blocks_needed.items():
            missing = needed - group.spare_blocks(self.running)
            if missing > 0:
                return self.running.victims_for_blocks(
                    share_id, group, needed=needed, missing=missing
                )
        return for_batch_slot

    def _candidates(self) -> Iterator[Candidate]:
        heads = [sequence for sequence in self.waiting.heads() if not sequence.is_blocked]
        heads.sort(key=lambda sequence: self.running.count_of(sequence.share_id))
        for sequence in heads[:_LOOK_AHEAD]:
            prefix = self.cache.find_prefix(sequence)
            if prefix is None:
                continue
            blocks_needed = {}
            for group in self.cache.paged:
                shared = group.pool.count_in_use(prefix.cached[group])
                blocks_needed[group] = group.blocks_needed(sequence, prefix.shared_length) - shared
            uncomputed = len(sequence.tokens) - prefix.length
            yield Candidate(sequence, prefix, uncomputed, blocks_needed)
