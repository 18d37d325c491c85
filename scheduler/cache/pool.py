"""A pool of KV blocks or of state slots, with reference counts and a prefix cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class ComputedBlock:
    """A block that holds what its hash says.

    The pool drops this object before it reuses the block. Another thread can therefore copy the
    block without a lock, and then check that the same object is still there.
    """

    block: int


class BlockPool:
    """Hands out block numbers. A block is in use, idle in the prefix cache, or empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.computed: dict[bytes, ComputedBlock] = {}
        self._ref_counts: dict[int, int] = {}
        self._first_unused = 0
        self._empty: list[int] = []
        # Both are in the order of eviction. The second is a part of the first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_low_priority: OrderedDict[int, None] = OrderedDict()
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def free(self) -> int:
        return self.capacity - len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._block_of_hash)

    def allocate(self) -> int:
        """Take a free block, evicting one from the prefix cache if none is empty."""
        # Empty blocks come before unused ones, so memory is touched only as it is needed.
        if self._empty:
            block = self._empty.pop()
        elif self._first_unused < self.capacity:
            block = self._first_unused
            self._first_unused += 1
        else:
            block = self._evict()
        self._ref_counts[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Take one more reference to each of these blocks."""
        for block in blocks:
            self._remove_from_idle(block)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def release(self, blocks: Iterable[int], *, low_priority: bool = False) -> None:
        """Give up one reference to each of these blocks.

        Once blocks of low priority fill half of the pool, they evict only each other.
        So one long prompt cannot flush everything else.
        """
        # Last block first: a prefix is then evicted from its end, and its start stays useful.
        for block in reversed(list(blocks)):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_of_block:
                self._idle[block] = None
                if low_priority:
                    self._idle_low_priority[block] = None
            else:
                self._empty.append(block)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def count_in_use(self, blocks: Iterable[int]) -> int:
        return sum(block in self._ref_counts for block in blocks)

    def holds(self, digest: bytes) -> bool:
        return digest in self._block_of_hash

    def find(self, digest: bytes) -> int | None:
        return self._block_of_hash.get(digest)

    def find_all(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks with these hashes, which must all be cached."""
        return [self._block_of_hash[digest] for digest in hashes]

    def publish(self, block: int, digest: bytes) -> bool:
        """Put a full block into the prefix cache. Return False if that hash is there already."""
        if digest in self._block_of_hash:
            return False
        self._block_of_hash[digest] = block
        self._hash_of_block[block] = digest
        return True

    def mark_computed(self, block: int) -> None:
        """Record that the runner has filled a published block."""
        self.computed[self._hash_of_block[block]] = ComputedBlock(block)

    def unpublish(self, block: int) -> None:
        """Take a block that is not idle out of the prefix cache."""
        digest = self._hash_of_block.pop(block)
        del self._block_of_hash[digest]
        self.computed.pop(digest, None)

    def discard(self, digest: bytes) -> None:
        """Empty the block with this hash, unless it is gone or in use."""
        block = self.find(digest)
        if block is not None and block in self._idle:
            self._remove_from_idle(block)
            self.unpublish(block)
            self._empty.append(block)

    def _evict(self) -> int:
        if 2 * len(self._idle_low_priority) >= self.capacity:
            block = next(iter(self._idle_low_priority))
        else:
            block = next(iter(self._idle))
        self._remove_from_idle(block)
        self.unpublish(block)
        return block

    def _remove_from_idle(self, block: int) -> None:
        self._idle.pop(block, None)
        self._idle_low_priority.pop(block, None)
