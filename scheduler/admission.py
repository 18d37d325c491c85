"""Chooses which waiting sequences start, and which running ones make room for them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from scheduler.blocks import BlockPool, hash_full_blocks
from scheduler.config import SchedulerConfig
from scheduler.running import RunningSet
from scheduler.sequence import Sequence
from scheduler.waiting import WaitingQueue

# Looking a prompt up in the cache takes time, so a step considers only this many owners.
_LOOK_AHEAD = 32


@dataclass(frozen=True, slots=True)
class Candidate:
    sequence: Sequence
    cached: list[int]
    uncomputed: int
    # Room for the whole prompt, or its first chunks would be computed only to be preempted.
    blocks: int


@dataclass(frozen=True, slots=True)
class Admission:
    """The owner with the fewest running sequences goes first."""

    config: SchedulerConfig
    pool: BlockPool
    running: RunningSet
    waiting: WaitingQueue
    seats: int

    def next_to_start(self, most_tokens: int | None = None) -> Candidate | None:
        """With `most_tokens`, the next one that has at most that many to compute."""
        if (seats := self.seats - len(self.running)) <= 0:
            return None
        spare, passed = self._spare_blocks(), False
        for each in self._candidates():
            if each.blocks > spare:
                # Blocks are saved up for an owner with nothing running, or it might never start.
                if not self.running.count_of(each.sequence.owner):
                    return None
            elif most_tokens is None or each.uncomputed <= most_tokens:
                return each
            elif not passed:
                # The first in line keeps its room, or whoever gave way to it would come back.
                spare, passed = spare - each.blocks, True
                if seats == 1:
                    return None
        return None

    def in_the_way(self) -> list[Sequence]:
        """The running sequences that hold what is due to the next waiting one."""
        if not self.running.has_extras or not (each := next(self._candidates(), None)):
            return []
        owner, seats = each.sequence.owner, []
        if len(self.running) >= self.seats:
            if (seat := self.running.seat_for(owner)) is None:
                return []
            seats = [seat]
        if (short := each.blocks - self._spare_blocks()) > 0:
            return self.running.blocks_for(owner, each.blocks, short, self.pool)
        return seats

    def _candidates(self) -> Iterator[Candidate]:
        heads = (sequence for sequence in self.waiting.heads() if not sequence.is_held)
        in_order = sorted(heads, key=lambda sequence: self.running.count_of(sequence.owner))
        for sequence in in_order[:_LOOK_AHEAD]:
            cached = self._cached_prefix(sequence)
            uncomputed = len(sequence.tokens) - len(cached) * self.config.block_size
            blocks = self._all_blocks(sequence) - self.pool.count_in_use(cached)
            yield Candidate(sequence, cached, uncomputed, blocks)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self.config.enable_prefix_caching:
            return []
        size = self.config.block_size
        usable = sequence.first_logits_position // size
        return self.pool.find_prefix(hash_full_blocks(sequence, size)[:usable])

    def _spare_blocks(self) -> int:
        """Free, and not needed for the tokens that running sequences already have."""
        promised = (self._all_blocks(each) - len(each.block_table) for each in self.running)
        return self.pool.free - sum(count for count in promised if count > 0)

    def _all_blocks(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.config.block_size)
