"""The state of recurrent layers: a slot for each running sequence, and snapshots to resume from.

A state cannot be cut back to an earlier position, as a block table can. So a snapshot is kept
where a later prompt is likely to branch off, at every `snapshot_interval`, and at the last block
boundary of a reply. A snapshot is never copied: the runner computes up to it in a slot of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from scheduler.cache.hashing import hash_full_blocks
from scheduler.cache.kinds import Recurrent
from scheduler.cache.manager import CacheManager, Lookup, PrefixMatch
from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.stats import Stats
from scheduler.step import NO_STATE, StatePath


@dataclass(slots=True)
class _Slots:
    """The slots that one running sequence holds."""

    # A step ends in this one, unless it ends on a snapshot.
    own: int
    # Where the state is now: `own`, a snapshot, or `NO_STATE`.
    current: int
    # By position, the further states that this step keeps: snapshots, and those before drafts.
    kept: dict[int, int] = field(default_factory=dict)
    # The same for the step that runs ahead.
    kept_ahead: dict[int, int] = field(default_factory=dict)
    # The hash of the newest snapshot within the reply.
    reply_snapshot: bytes | None = None


class RecurrentManager(CacheManager):
    def __init__(self, kind: Recurrent, config: SchedulerConfig) -> None:
        super().__init__(kind, config)
        self._slots: dict[Sequence, _Slots] = {}
        # Hashes of the snapshots that this step writes. They cannot be read before the next.
        self._being_written: set[bytes] = set()

    def resume_points(
        self, hashes: list[bytes], counts: Iterable[int], is_cached: Lookup
    ) -> Iterable[int]:
        return (count for count in counts if is_cached(hashes[count - 1]))

    def hashes_to_reuse(self, hashes: list[bytes], match: PrefixMatch) -> list[bytes]:
        return [hashes[match.resumable - 1]] if match.resumable else []

    def will_hold(self, digest: bytes) -> bool:
        return digest in self._being_written or self.pool.holds(digest)

    def can_start(self, reused: list[bytes]) -> bool:
        if not self._being_written.isdisjoint(reused):
            return False
        snapshots = self.pool.find_all(reused)
        # An idle snapshot counts as free, but cannot also become the sequence's own slot.
        idle_snapshots = len(snapshots) - self.pool.count_in_use(snapshots)
        return self.pool.free > idle_snapshots

    def start(self, sequence: Sequence, cached: list[int]) -> None:
        self.pool.share(cached)
        snapshot = cached[0] if cached else NO_STATE
        self._slots[sequence] = _Slots(own=self.pool.allocate(), current=snapshot)

    def room_for_drafts(self, sequence: Sequence) -> int:
        # Each drafted token takes a slot, and half of the slots are left to snapshots.
        return max(0, self.pool.capacity // 2 - self.pool.in_use)

    def current_slot(self, sequence: Sequence) -> int:
        return self._slots[sequence].current

    @contextmanager
    def spare_slot(self) -> Iterator[int]:
        """Lend a slot, for which `room_for_drafts` must have had room."""
        slot = self.pool.allocate()
        try:
            yield slot
        finally:
            self.pool.release([slot])

    def reserve(self, sequence: Sequence, length: int) -> None:
        if not sequence.drafted:
            return
        # Any drafted token may be rejected, so the state before each is kept.
        end = len(sequence.tokens)
        positions = list(range(end - sequence.drafted, end))
        if end % self._block_size == 0:
            positions.append(end)
        kept = self._slots[sequence].kept
        for position in positions:
            if position not in kept:
                kept[position] = self.pool.allocate()

    def reserve_ahead(self, sequence: Sequence, end: int) -> int | None:
        """Return the slot in which the next step will end at `end`, or None if none is free."""
        slots = self._slots[sequence]
        ends_on_snapshot = self._config.enable_prefix_caching and end % self._block_size == 0
        if not ends_on_snapshot:
            return slots.own
        if not self.pool.free:
            return None
        slot = self.pool.allocate()
        slots.kept_ahead = {end: slot}
        return slot

    def publish(self, sequence: Sequence, end: int) -> None:
        kept = self._slots[sequence].kept
        # The latest positions go first, since slots may run out.
        for position in sorted(self._snapshot_positions(sequence, end), reverse=True):
            digest = self._hash_at(sequence, position)
            if position in kept:
                self._being_written.add(digest)
            elif self.pool.free and not self.will_hold(digest):
                self._being_written.add(digest)
                kept[position] = self.pool.allocate()

    def path(self, sequence: Sequence, end: int) -> StatePath:
        """Return `Slice.states` for a step that computes the sequence up to `end`."""
        slots = self._slots[sequence]
        stops = {end: slots.own} | slots.kept
        return (sequence.computed, slots.current), *sorted(stops.items())

    def advance(self, sequence: Sequence, computed: int, accepted: int) -> None:
        slots = self._slots[sequence]
        self._release_current_snapshot(sequence)
        for position, slot in sorted(slots.kept.items()):
            if position <= computed:
                self._publish_snapshot(sequence, position, slot)
            if position == computed:
                slots.current = slot
            else:
                is_branch = position in sequence.likely_branches
                self.pool.release([slot], low_priority=not is_branch)
        slots.kept = slots.kept_ahead
        slots.kept_ahead = {}

    def end_step(self, *, succeeded: bool) -> None:
        self._being_written.clear()

    def free(self, sequence: Sequence) -> None:
        self._release_current_snapshot(sequence)
        slots = self._slots.pop(sequence)
        self.pool.release([slots.own, *slots.kept.values(), *slots.kept_ahead.values()])

    def report(self, stats: Stats) -> None:
        stats.states = self.pool.capacity
        stats.states_in_use = self.pool.in_use
        stats.snapshots = self.pool.cached

    def _snapshot_positions(self, sequence: Sequence, end: int) -> set[int]:
        """Return the positions worth a snapshot among those that this step computes."""
        interval = self._config.snapshot_interval
        positions = set(sequence.likely_branches)
        positions.update(range(end - end % interval, sequence.computed, -interval))
        if sequence.generated:
            positions.add(end - end % self._block_size)
        return {position for position in positions if sequence.computed < position <= end}

    def _release_current_snapshot(self, sequence: Sequence) -> None:
        slots = self._slots[sequence]
        if slots.current not in (slots.own, NO_STATE):
            is_regular = sequence.computed % self._config.snapshot_interval == 0
            is_branch = sequence.computed in sequence.likely_branches
            self.pool.release([slots.current], low_priority=is_regular and not is_branch)
        slots.current = slots.own

    def _publish_snapshot(self, sequence: Sequence, position: int, slot: int) -> None:
        if position % self._block_size or not self._config.enable_prefix_caching:
            return
        digest = self._hash_at(sequence, position)
        if not self.pool.publish(slot, digest):
            return
        self.pool.mark_computed(slot)
        is_regular = position % self._config.snapshot_interval == 0
        if is_regular or position in sequence.likely_branches:
            return
        # Of the block boundaries within a reply, only the last is worth a slot.
        slots = self._slots[sequence]
        if slots.reply_snapshot:
            self.pool.discard(slots.reply_snapshot)
        slots.reply_snapshot = digest

    def _hash_at(self, sequence: Sequence, position: int) -> bytes:
        """Return the hash of the block that ends at this position."""
        return hash_full_blocks(sequence, self._block_size)[position // self._block_size - 1]
