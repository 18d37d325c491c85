"""The state of recurrent layers: a slot for each running sequence, and snapshots to resume from.

A state cannot be cut back to an earlier position, as a table of blocks can. So it is kept where a
later prompt is likely to branch off, at every `snapshot_interval`, and at the last block boundary
of a reply. A snapshot is never copied: the runner computes up to it in a slot of its own.
"""

from __future__ import annotations

from scheduler.blocks import BlockPool, hash_full_blocks
from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.step import NO_STATE


class States:
    def __init__(self, config: SchedulerConfig) -> None:
        self.pool, self._config = BlockPool(config.states), config
        # This step writes them, so they cannot be read before the next.
        self.coming: set[bytes] = set()
        self._own: dict[Sequence, int] = {}
        # Where each sequence's state is now: its own slot, or another that it holds for a step.
        self._current: dict[Sequence, int] = {}
        self._extra: dict[Sequence, dict[int, int]] = {}
        self._next_extra: dict[Sequence, dict[int, int]] = {}
        self._latest: dict[Sequence, bytes] = {}

    def has_room(self, snapshot: int) -> bool:
        to_wake = snapshot != NO_STATE and not self.pool.count_in_use([snapshot])
        return self.pool.free > to_wake

    def start(self, sequence: Sequence, snapshot: int) -> None:
        self.pool.share([] if snapshot == NO_STATE else [snapshot])
        self._current[sequence], self._own[sequence] = snapshot, self.pool.allocate()

    def plan_snapshots(self, sequence: Sequence, end: int) -> None:
        """The latest places first, since slots may run out."""
        size, interval = self._config.block_size, self._config.snapshot_interval
        places = {
            *sequence.likely_branches,
            *range(end - end % interval, sequence.computed, -interval),
        }
        if sequence.generated:
            places.add(end - end % size)
        for place in sorted((at for at in places if sequence.computed < at <= end), reverse=True):
            digest = self._digest(sequence, place)
            if place in self._extra.get(sequence, ()):
                self.coming.add(digest)
            elif self.pool.free and digest not in self.coming and self.pool.find(digest) is None:
                self.coming.add(digest)
                self._extra.setdefault(sequence, {})[place] = self.pool.allocate()

    @property
    def room_for_drafts(self) -> int:
        """A drafted token takes a slot, and half of the slots are left to snapshots."""
        return max(0, self.pool.capacity // 2 - self.pool.in_use)

    def plan_draft(self, sequence: Sequence) -> None:
        """The state before each drafted token is kept, since any of them may be rejected."""
        extra, end = self._extra.setdefault(sequence, {}), len(sequence.tokens)
        ends_block = end % self._config.block_size == 0
        for place in range(end - sequence.drafted, end + ends_block):
            if place not in extra:
                extra[place] = self.pool.allocate()

    def plan_ahead(self, sequence: Sequence, end: int) -> int | None:
        """The slot in which the next step will end, which is one token later."""
        if end % self._config.block_size or not self._config.enable_prefix_caching:
            return self._own[sequence]
        if not self.pool.free:
            return None
        self._next_extra[sequence] = {end: (slot := self.pool.allocate())}
        return slot

    def path(self, sequence: Sequence, end: int) -> tuple[tuple[int, int], ...]:
        """See `Slice.states`."""
        stops = {end: self._own[sequence]} | self._extra.get(sequence, {})
        return (sequence.computed, self._current[sequence]), *sorted(stops.items())

    def advance(self, sequence: Sequence, computed: int) -> None:
        """The step has run, and its results hold up to `computed`."""
        self._let_go_of_snapshot(sequence)
        for place, slot in sorted(self._extra.pop(sequence, {}).items()):
            if place <= computed:
                self._publish(sequence, place, slot)
            if place == computed:
                self._current[sequence] = slot
            else:
                self.pool.release([slot], minor=place not in sequence.likely_branches)
        if planned := self._next_extra.pop(sequence, None):
            self._extra[sequence] = planned

    def evict(self, sequence: Sequence) -> None:
        self._let_go_of_snapshot(sequence)
        extra = self._extra.pop(sequence, {}) | self._next_extra.pop(sequence, {})
        self.pool.release([self._own.pop(sequence), *extra.values()])
        del self._current[sequence]
        self._latest.pop(sequence, None)

    def _let_go_of_snapshot(self, sequence: Sequence) -> None:
        held, own = self._current[sequence], self._own[sequence]
        if held not in (own, NO_STATE):
            at = sequence.computed
            passing = (
                at % self._config.snapshot_interval == 0 and at not in sequence.likely_branches
            )
            self.pool.release([held], minor=passing)
        self._current[sequence] = own

    def _publish(self, sequence: Sequence, place: int, slot: int) -> None:
        config = self._config
        if place % config.block_size or not config.enable_prefix_caching:
            return
        if not self.pool.publish(slot, digest := self._digest(sequence, place)):
            return
        self.pool.prove(slot)
        if place % config.snapshot_interval and place not in sequence.likely_branches:
            # Of the boundaries within a reply, only the last is worth a slot.
            self.pool.discard(self._latest.get(sequence, b""))
            self._latest[sequence] = digest

    def _digest(self, sequence: Sequence, place: int) -> bytes:
        size = self._config.block_size
        return hash_full_blocks(sequence, size)[place // size - 1]
