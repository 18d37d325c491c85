"""Each sequence's table of KV blocks, for layers that see everything or only a window."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator

from scheduler.blocks import BlockPool
from scheduler.config import SchedulerConfig, window_span
from scheduler.sequence import Sequence


class Pages:
    def __init__(self, capacity: int, block_size: int) -> None:
        self.pool, self._size = BlockPool(capacity), block_size
        # Published in this step, and so not computed yet.
        self._unproven: list[int] = []

    def table(self, sequence: Sequence) -> array[int]:
        return sequence.block_table

    def held(self, sequence: Sequence) -> array[int]:
        return sequence.block_table

    def needed(self, sequence: Sequence, computed: int) -> int:
        """The most blocks that it holds while it computes the rest of the tokens it has."""
        return -(-len(sequence.tokens) // self._size)

    def spare(self, running: Iterable[Sequence]) -> int:
        """Free, and not needed for the tokens that running sequences already have."""
        promised = (self.needed(each, each.computed) - len(self.held(each)) for each in running)
        return self.pool.free - sum(count for count in promised if count > 0)

    def room(self, sequence: Sequence) -> int:
        """The length that it could reach with all free blocks."""
        return (len(self.table(sequence)) + self.pool.free) * self._size

    def start(self, sequence: Sequence, cached: list[int]) -> None:
        self.pool.share(cached)
        self.table(sequence).extend(cached)

    def reserve(self, sequence: Sequence, length: int) -> None:
        table = self.table(sequence)
        while len(table) * self._size < length:
            table.append(self.pool.allocate())

    def publish(self, sequence: Sequence, filled: range) -> None:
        hashes, table = sequence.block_hashes, self.table(sequence)
        offered = (table[at] for at in filled if self.pool.publish(table[at], hashes[at]))
        self._unproven += offered

    def settle(self, *, computed: bool) -> None:
        while self._unproven:
            (self.pool.prove if computed else self.pool.forget)(self._unproven.pop())

    def evict(self, sequence: Sequence) -> None:
        self.pool.release(self.held(sequence))
        del self.table(sequence)[:]


class WindowPages(Pages):
    """A table keeps its length, but its entries before the window mean nothing any more."""

    def __init__(self, config: SchedulerConfig) -> None:
        super().__init__(config.window_blocks, config.block_size)
        self._window = config.window
        self._span = window_span(config.window, config.max_num_batched_tokens, config.block_size)

    def first_seen(self, position: int) -> int:
        """The first block that the token at this position attends to."""
        return max(0, position + 1 - self._window) // self._size

    def table(self, sequence: Sequence) -> array[int]:
        return sequence.window_table

    def held(self, sequence: Sequence) -> array[int]:
        return sequence.window_table[self.first_seen(sequence.computed) :]

    def needed(self, sequence: Sequence, computed: int) -> int:
        return min(super().needed(sequence, computed) - self.first_seen(computed), self._span)

    def resumable(self, are_cached: Iterable[bool]) -> Iterator[int]:
        """Each count of blocks before whose end the whole window is cached."""
        after_gap = 0
        for count, is_cached in enumerate(are_cached, 1):
            if not is_cached:
                after_gap = count
            if after_gap <= self.first_seen(count * self._size):
                yield count

    def find(self, hashes: list[bytes]) -> list[int]:
        return self.pool.find_prefix(hashes[self.first_seen(len(hashes) * self._size) :])

    def start(self, sequence: Sequence, cached: list[int]) -> None:
        sequence.window_table.extend([0] * self.first_seen(sequence.computed))
        super().start(sequence, cached)

    def slide(self, sequence: Sequence, computed: int) -> None:
        """Let go of what the window leaves on its way to `computed`."""
        for index in range(self.first_seen(sequence.computed), self.first_seen(computed)):
            places = sequence.likely_branches
            wanted = any(self.first_seen(at) <= index < at // self._size for at in places)
            self.pool.release([sequence.window_table[index]], minor=not wanted)
