"""All cache groups of a model, kept in step with each other."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias, assert_never

from scheduler.cache.hashing import reusable_hashes
from scheduler.cache.kinds import Paged, Recurrent, Windowed
from scheduler.cache.manager import CacheKey, CacheManager, Lookup, PrefixMatch
from scheduler.cache.paged import PagedManager, WindowedManager
from scheduler.cache.recurrent import RecurrentManager
from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.step import Slice, StatePath
from scheduler.whole_runs import NO_RUNS, WholeRuns

# Takes a cache group's name, the source and the target. It is called between steps.
CopyBlock: TypeAlias = Callable[[str, int, int], None]


@dataclass(frozen=True, slots=True)
class Prefix:
    """What the prefix cache has of a sequence."""

    # The positions in whole blocks.
    shared_length: int
    # The blocks or the snapshot that the sequence reuses in each group.
    cached: dict[CacheManager, list[int]]
    # A sibling's block in each group, whose first `copied_length` positions come after those.
    copied: dict[PagedManager, int] = field(default_factory=dict)
    copied_length: int = 0

    @property
    def length(self) -> int:
        """The position from which computing goes on."""
        return self.shared_length + self.copied_length


class Cache:
    def __init__(self, config: SchedulerConfig, copy_block: CopyBlock | None = None) -> None:
        self._config = config
        self._copy_block = copy_block
        self._block_size = config.block_size
        self.managers: list[CacheManager] = []
        # The managers that give a sequence a block table, in the order of those tables.
        self.paged: list[PagedManager] = []
        self.recurrent: RecurrentManager | None = None
        for kind in config.cache_groups:
            match kind:
                case Paged():
                    self._add_paged(PagedManager(kind, config, table_index=len(self.paged)))
                case Windowed():
                    self._add_paged(WindowedManager(kind, config, table_index=len(self.paged)))
                case Recurrent():
                    self.recurrent = RecurrentManager(kind, config)
                    self.managers.append(self.recurrent)
                case _:
                    assert_never(kind)
        self.pools = {manager.name: manager.pool for manager in self.managers}
        # Gets the block hashes of each prompt once it is computed, and of each sequence that
        # leaves. It is how the cache on disk learns what to write.
        self.on_computed: Callable[[list[bytes]], None] | None = None
        self._unannounced: list[list[bytes]] = []

    def _add_paged(self, manager: PagedManager) -> None:
        self.paged.append(manager)
        self.managers.append(manager)

    def match(
        self, hashes: list[bytes], runs: WholeRuns, lookup_for: Callable[[CacheManager], Lookup]
    ) -> PrefixMatch:
        """Find how much of a prompt is cached. `lookup_for` says where to look for each group."""
        has_block = lookup_for(self.paged[0])
        matched = 0
        while matched < len(hashes) and has_block(hashes[matched]):
            matched += 1
        counts: Iterable[int] = range(matched, 0, -1)
        counts = (count for count in counts if not runs.cuts(count * self._block_size))
        for manager in self.managers:
            counts = manager.resume_points(hashes[:matched], counts, lookup_for(manager))
        return PrefixMatch(matched, resumable=next(iter(counts), 0))

    def keys_to_reuse(self, hashes: list[bytes], match: PrefixMatch) -> list[CacheKey]:
        """List the items of all groups that a sequence with this match starts from."""
        return [
            CacheKey(manager.name, digest)
            for manager in self.managers
            for digest in manager.hashes_to_reuse(hashes, match)
        ]

    def find_prefix(self, sequence: Sequence) -> Prefix | None:
        """Return what a waiting sequence can reuse, or None if it cannot start in this step."""
        hashes = []
        if self._config.enable_prefix_caching:
            hashes = reusable_hashes(sequence, self._block_size)
        match = self.match(hashes, sequence.whole_runs, lambda manager: manager.will_hold)
        copied: dict[PagedManager, int] = {}
        copied_length = 0
        if sequence.fork and (siblings := self._siblings_blocks(sequence)):
            count, rest = divmod(sequence.fork.position, self._block_size)
            # The copy brings the end of any run that the last block's edge cuts.
            at_fork = self.match(hashes[:count], NO_RUNS, lambda manager: manager.will_hold)
            if match.resumable <= count == at_fork.resumable:
                if any(group.is_being_written(block) for group, block in siblings.items()):
                    return None
                match = at_fork
                copied = siblings
                copied_length = rest
        cached = {}
        for manager in self.managers:
            reused = manager.hashes_to_reuse(hashes, match)
            if not manager.can_start(reused):
                return None
            cached[manager] = manager.pool.find_all(reused)
        return Prefix(match.resumable * self._block_size, cached, copied, copied_length)

    def _siblings_blocks(self, sequence: Sequence) -> dict[PagedManager, int]:
        """Return each group's block to copy at a sequence's fork, or none unless all have one."""
        assert sequence.fork is not None
        position, digest = sequence.fork
        # A recurrent state is only cached at the edges of blocks.
        if self._copy_block is None or self.recurrent or digest is None:
            return {}
        if position > sequence.first_logits_position or sequence.whole_runs.cuts(position):
            return {}
        if not all(group.pool.holds(digest) for group in self.paged):
            return {}
        return {group: group.pool.find_all([digest])[0] for group in self.paged}

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        """Give a newly admitted sequence its cached prefix."""
        size = self._block_size
        # A chat's next turn repeats the prompt, short of the few tokens that opened the reply.
        next_turn = (sequence.prompt_length // size - 1) * size
        # Where this prompt parts from an earlier one, others may too: after a system prompt, say.
        matched_length = len(prefix.cached[self.paged[0]]) * size
        branches = [prefix.shared_length, min(matched_length, next_turn), next_turn]
        if sequence.fork:
            branches.append(sequence.fork.position // size * size)
        runs = sequence.whole_runs
        sequence.likely_branches = tuple(runs.block_edge(branch, size) for branch in branches)
        sequence.computed = prefix.shared_length
        sequence.block_tables = tuple(array("i") for _ in self.paged)
        for manager in self.managers:
            manager.start(sequence, prefix.cached[manager])
        for group, source in prefix.copied.items():
            assert self._copy_block is not None
            self._copy_block(group.name, source, group.append_block(sequence))
            group.advance(sequence, prefix.length, accepted=0)
        sequence.computed = prefix.length

    def short_of_blocks(self, sequence: Sequence, length: int) -> PagedManager | None:
        """Return a group with too few free blocks for the sequence to reach this length."""
        for manager in self.paged:
            if manager.reachable_length(sequence) < length:
                return manager
        return None

    def room_for_drafts(self, sequence: Sequence) -> int:
        return min(manager.room_for_drafts(sequence) for manager in self.managers)

    def reserve(self, sequence: Sequence, length: int) -> None:
        for manager in self.managers:
            manager.reserve(sequence, length)

    def reserve_ahead(self, sequence: Sequence, current: Slice) -> StatePath | None:
        """Make room for the token after a slice. Return its `Slice.states`, or None if full."""
        end = current.end + 1
        if current.end % self._block_size == 0:
            if self.short_of_blocks(sequence, end):
                return None
            for manager in self.paged:
                manager.reserve(sequence, end)
        if not self.recurrent:
            return ()
        slot = self.recurrent.reserve_ahead(sequence, end)
        if slot is None:
            return None
        return current.states[-1], (end, slot)

    def state_path(self, sequence: Sequence, end: int) -> StatePath:
        return self.recurrent.path(sequence, end) if self.recurrent else ()

    def publish(self, sequence: Sequence, end: int) -> None:
        """Put what this step will compute into the prefix cache.

        That happens before the step, so that requests which arrive together share a prefix.
        """
        completes_a_block = sequence.computed // self._block_size < end // self._block_size
        if completes_a_block and self._config.enable_prefix_caching:
            for manager in self.managers:
                manager.publish(sequence, end)

    def advance(self, sequence: Sequence, count: int, accepted: int) -> None:
        """Record that a step computed `count` known tokens, and then `accepted` drafted ones."""
        computed = sequence.computed + count + accepted
        for manager in self.managers:
            manager.advance(sequence, computed, accepted)
        completes_prompt = sequence.computed < sequence.prompt_length <= computed
        sequence.computed = computed
        if completes_prompt:
            self._note_computed(sequence)

    def end_step(self, *, succeeded: bool) -> None:
        for manager in self.managers:
            manager.end_step(succeeded=succeeded)
        self.announce_computed()

    def free(self, sequence: Sequence) -> None:
        """Release all that a sequence holds. Its full blocks stay in the prefix cache."""
        self._note_computed(sequence)
        for manager in self.managers:
            manager.free(sequence)
        sequence.block_tables = ()
        sequence.computed = 0

    def announce_computed(self) -> None:
        """Call `on_computed`. This must wait until no step is under way."""
        while self.on_computed and self._unannounced:
            self.on_computed(self._unannounced.pop(0))

    def _note_computed(self, sequence: Sequence) -> None:
        if self.on_computed:
            full_blocks = sequence.computed // self._block_size
            self._unannounced.append(sequence.block_hashes[:full_blocks])
