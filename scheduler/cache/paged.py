"""Block tables, for layers that attend to all earlier positions or to a window of them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from scheduler.arithmetic import ceil_div
from scheduler.cache.hashing import hash_full_blocks
from scheduler.cache.kinds import Paged, Windowed
from scheduler.cache.manager import CacheManager, Lookup, PrefixMatch
from scheduler.config import SchedulerConfig
from scheduler.sequence import Sequence
from scheduler.stats import Stats


class PagedManager(CacheManager):
    """Gives a sequence a block for every `block_size` positions, until it leaves."""

    def __init__(self, kind: Paged | Windowed, config: SchedulerConfig, table_index: int) -> None:
        """`table_index` is this group's place in `Sequence.block_tables`."""
        super().__init__(kind, config)
        self._table_index = table_index
        self._published_in_step: list[int] = []

    def held(self, sequence: Sequence) -> array[int]:
        """Return the blocks to which a running sequence has a reference."""
        return self._table(sequence)

    def blocks_needed(self, sequence: Sequence, computed: int) -> int:
        """Return the most blocks that a sequence holds while it computes the tokens it has."""
        return ceil_div(len(sequence.tokens), self._block_size)

    def spare_blocks(self, running: Iterable[Sequence]) -> int:
        """Count the free blocks that no running sequence needs for the tokens it has."""
        spare = self.pool.free
        for sequence in running:
            needed = self.blocks_needed(sequence, sequence.computed)
            spare -= max(0, needed - len(self.held(sequence)))
        return spare

    def reachable_length(self, sequence: Sequence) -> int:
        """Return the length that a running sequence could reach with all free blocks."""
        return (len(self._table(sequence)) + self.pool.free) * self._block_size

    def resume_points(
        self, hashes: list[bytes], counts: Iterable[int], is_cached: Lookup
    ) -> Iterable[int]:
        # The counts come from this group's own blocks.
        return counts

    def hashes_to_reuse(self, hashes: list[bytes], match: PrefixMatch) -> list[bytes]:
        # Blocks past the point of resuming are shared too: computing them again, for another
        # group's sake, writes the very same bits. Only a prediction layer's may differ a little.
        return hashes[: match.matched]

    def start(self, sequence: Sequence, cached: list[int]) -> None:
        self.pool.share(cached)
        self._table(sequence).extend(cached)

    def is_being_written(self, block: int) -> bool:
        """Tell whether a cached block is only filled by the step that is being planned."""
        return block in self._published_in_step

    def append_block(self, sequence: Sequence) -> int:
        block = self.pool.allocate()
        self._table(sequence).append(block)
        return block

    def room_for_drafts(self, sequence: Sequence) -> int:
        return self.reachable_length(sequence) - len(sequence.tokens)

    def reserve(self, sequence: Sequence, length: int) -> None:
        table = self._table(sequence)
        while len(table) * self._block_size < length:
            table.append(self.pool.allocate())

    def publish(self, sequence: Sequence, end: int) -> None:
        self._publish_blocks(sequence, sequence.computed, end)

    def advance(self, sequence: Sequence, computed: int, accepted: int) -> None:
        # Drafted tokens could not be published before they were accepted.
        if accepted and self._config.enable_prefix_caching:
            self._publish_blocks(sequence, computed - accepted, computed)

    def end_step(self, *, succeeded: bool) -> None:
        for block in self._published_in_step:
            if succeeded:
                self.pool.mark_computed(block)
            else:
                self.pool.unpublish(block)
        self._published_in_step.clear()

    def free(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))

    def report(self, stats: Stats) -> None:
        stats.blocks = self.pool.capacity
        stats.blocks_in_use = self.pool.in_use

    def _table(self, sequence: Sequence) -> array[int]:
        return sequence.block_tables[self._table_index]

    def _publish_blocks(self, sequence: Sequence, start: int, end: int) -> None:
        """Publish the blocks that the positions from `start` to `end` complete."""
        hashes = hash_full_blocks(sequence, self._block_size)
        table = self._table(sequence)
        for index in range(start // self._block_size, end // self._block_size):
            if self.pool.publish(table[index], hashes[index]):
                self._published_in_step.append(table[index])


class WindowedManager(PagedManager):
    """Releases blocks as the window passes them.

    A block table keeps its length, but its entries before the window mean nothing any more.
    """

    def __init__(self, kind: Windowed, config: SchedulerConfig, table_index: int) -> None:
        super().__init__(kind, config, table_index)
        self._window = kind.window
        self._most_blocks = kind.most_blocks(config.max_num_batched_tokens, config.block_size)

    def held(self, sequence: Sequence) -> array[int]:
        return self._table(sequence)[self._first_block_seen(sequence.computed) :]

    def blocks_needed(self, sequence: Sequence, computed: int) -> int:
        remaining = super().blocks_needed(sequence, computed) - self._first_block_seen(computed)
        return min(remaining, self._most_blocks)

    def resume_points(
        self, hashes: list[bytes], counts: Iterable[int], is_cached: Lookup
    ) -> Iterable[int]:
        with_whole_window = set()
        after_last_gap = 0
        for count, digest in enumerate(hashes, 1):
            if not is_cached(digest):
                after_last_gap = count
            if after_last_gap <= self._first_block_seen(count * self._block_size):
                with_whole_window.add(count)
        return (count for count in counts if count in with_whole_window)

    def hashes_to_reuse(self, hashes: list[bytes], match: PrefixMatch) -> list[bytes]:
        first = self._first_block_seen(match.resumable * self._block_size)
        return hashes[first : match.resumable]

    def start(self, sequence: Sequence, cached: list[int]) -> None:
        before_window = [0] * self._first_block_seen(sequence.computed)
        self._table(sequence).extend(before_window)
        super().start(sequence, cached)

    def advance(self, sequence: Sequence, computed: int, accepted: int) -> None:
        super().advance(sequence, computed, accepted)
        table = self._table(sequence)
        old_first = self._first_block_seen(sequence.computed)
        new_first = self._first_block_seen(computed)
        for index in range(old_first, new_first):
            is_wanted = self._is_seen_from_a_branch(sequence, index)
            self.pool.release([table[index]], low_priority=not is_wanted)

    def report(self, stats: Stats) -> None:
        stats.window_blocks = self.pool.capacity
        stats.window_blocks_in_use = self.pool.in_use

    def _first_block_seen(self, position: int) -> int:
        """Return the first block that the token at this position attends to."""
        return max(0, position + 1 - self._window) // self._block_size

    def _is_seen_from_a_branch(self, sequence: Sequence, index: int) -> bool:
        """Tell whether a later prompt is likely to resume with this block in its window."""
        return any(
            self._first_block_seen(position) <= index < position // self._block_size
            for position in sequence.likely_branches
        )
