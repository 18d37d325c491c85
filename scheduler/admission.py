"""Chooses which waiting sequences start, and which running ones make room for them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from operator import gt, sub

from scheduler.cache import Cache, Prefix
from scheduler.running import RunningSet
from scheduler.sequence import Sequence
from scheduler.waiting import WaitingQueue

# Looking a prompt up in the cache takes time, so a step considers only this many owners.
_LOOK_AHEAD = 32


@dataclass(frozen=True, slots=True)
class Candidate:
    sequence: Sequence
    prefix: Prefix
    uncomputed: int
    # Room for the whole prompt, or its first chunks would be computed only to be preempted.
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Admission:
    """The owner with the fewest running sequences goes first."""

    cache: Cache
    running: RunningSet
    waiting: WaitingQueue
    seats: int

    def next_to_start(self, most_tokens: int | None = None) -> Candidate | None:
        """With `most_tokens`, the next one that has at most that many to compute."""
        if (seats := self.seats - len(self.running)) <= 0:
            return None
        spare, passed = self._spare_blocks(), False
        for each in self._candidates():
            if any(map(gt, each.blocks, spare)):
                # Blocks are saved up for an owner with nothing running, or it might never start.
                if not self.running.count_of(each.sequence.owner):
                    return None
            elif most_tokens is None or each.uncomputed <= most_tokens:
                return each
            elif not passed:
                # The first in line keeps its room, or whoever gave way to it would come back.
                spare, passed = list(map(sub, spare, each.blocks)), True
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
        for pages, needed in zip(self.cache.pages, each.blocks, strict=True):
            if (short := needed - pages.spare(self.running)) > 0:
                return self.running.blocks_for(owner, needed, short, pages)
        return seats

    def _candidates(self) -> Iterator[Candidate]:
        heads = (sequence for sequence in self.waiting.heads() if not sequence.is_held)
        in_order = sorted(heads, key=lambda sequence: self.running.count_of(sequence.owner))
        for sequence in in_order[:_LOOK_AHEAD]:
            if prefix := self.cache.find(sequence):
                blocks = [
                    pages.needed(sequence, prefix.length) - pages.pool.count_in_use(cached)
                    for pages, cached in zip(self.cache.pages, prefix.blocks, strict=True)
                ]
                yield Candidate(sequence, prefix, len(sequence.tokens) - prefix.length, blocks)

    def _spare_blocks(self) -> list[int]:
        return [pages.spare(self.running) for pages in self.cache.pages]
