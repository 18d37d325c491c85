"""A second home for cached blocks and snapshots, such as a disk. The engine never waits for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from scheduler.blocks import BlockPool
from scheduler.cache import Cache, Item, Part

# The engine copies about so much between two steps.
_BATCH_BYTES = 32 << 20
# A damaged item ends a chain, but an earlier snapshot may still be of use.
_ATTEMPTS = 3


class Store(Protocol):
    """None of its methods raises."""

    def has(self, item: Item) -> bool: ...

    def read(self, item: Item) -> bytes | memoryview | None:
        """None if it is gone or damaged. From then on it is not had."""

    def renew(self, item: Item, rank: float) -> bool:
        """Whether it is had. Items of the lowest rank are the first to go."""

    def write(self, item: Item, content: bytes, rank: float) -> bool:
        """Whether it is now had."""


@dataclass(frozen=True)
class Region:
    """The memory behind one pool."""

    memory: memoryview
    item_bytes: int

    def __getitem__(self, index: int) -> memoryview:
        return self.memory[index * self.item_bytes : (index + 1) * self.item_bytes]


class Shelf:
    """Its methods block. They are for any thread but the engine's, whose pools they only read."""

    def __init__(
        self,
        cache: Cache,
        regions: Mapping[Part, Region],
        store: Store,
        between_steps: Callable[[Callable[[], bool]], Future[bool]],
    ) -> None:
        self._cache, self._regions, self._store = cache, regions, store
        self._pools, self._between_steps = cache.pools, between_steps
        self._seconds_per_byte = 0.0

    def keep(self, hashes: list[bytes]) -> None:
        """Store all that the cache still has of a chain."""
        now = time.time()
        for index, digest in enumerate(hashes):
            # A chain goes from its end, so that its start stays useful.
            rank = now - index * 1e-6
            for part, pool in self._pools.items():
                is_had = self._store.renew((part, digest), rank)
                content = None if is_had else self._copy(part, pool, digest)
                if content is not None and not self._store.write((part, digest), content, rank):
                    return

    def _copy(self, part: Part, pool: BlockPool, digest: bytes) -> bytes | None:
        """The engine may take the block for something else meanwhile, but withdraws it first."""
        if (proof := pool.proofs.get(digest)) is None:
            return None
        content = bytes(self._regions[part][proof.block])
        return content if pool.proofs.get(digest) is proof else None

    def restore(self, hashes: list[bytes], seconds_per_block: float) -> int:
        """Bring in what spares computing of a chain, unless that is slower than computing it at
        this speed, which is 0 if unknown. Returns the blocks that are spared."""
        before = self._cache.reach(hashes, self._cache.holds)[1]
        for _ in range(_ATTEMPTS):
            matched, reached = self._cache.reach(hashes, self._is_at_hand)
            if reached <= before:
                break
            items = self._cache.needed_for(hashes, matched, reached)
            size = sum(
                self._regions[each[0]].item_bytes for each in items if not self._cache.holds(each)
            )
            if 0 < (reached - before) * seconds_per_block < size * self._seconds_per_byte:
                # So that one slow spell does not rule the store out for good.
                self._seconds_per_byte *= 0.8
                break
            if self._bring_in(items):
                break
        return max(0, self._cache.reach(hashes, self._cache.holds)[1] - before)

    def _is_at_hand(self, item: Item) -> bool:
        return self._cache.holds(item) or self._store.has(item)

    def _bring_in(self, items: list[Item]) -> bool:
        """Returns False if one could not be read."""
        self._between_steps(partial(self._refresh, items)).result()
        for batch in self._batches(items):
            started, found = time.perf_counter(), {}
            for item in batch:
                if (content := self._store.read(item)) is None:
                    break
                found[item] = content
            if size := sum(map(len, found.values())):
                cost = (time.perf_counter() - started) / size
                self._seconds_per_byte += (cost - self._seconds_per_byte) / 2
            if not self._between_steps(partial(self._adopt, found)).result():
                break
            if len(found) < len(batch):
                return False
        return True

    def _batches(self, items: list[Item]) -> Iterator[list[Item]]:
        batch, size = list[Item](), 0
        for item in (each for each in items if not self._cache.holds(each)):
            batch.append(item)
            size += self._regions[item[0]].item_bytes
            if size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _refresh(self, items: list[Item]) -> bool:
        """On the engine thread: what is cached of a chain must not make way for its rest."""
        for part, digest in reversed(items):
            if (block := self._pools[part].find(digest)) is not None:
                self._pools[part].share([block])
                self._pools[part].release([block])
        return True

    def _adopt(self, found: Mapping[Item, bytes | memoryview]) -> bool:
        """On the engine thread. Returns False if running sequences leave no room."""
        for (part, digest), content in found.items():
            if (pool := self._pools[part]).find(digest) is not None:
                continue
            if not pool.free:
                return False
            self._regions[part][block := pool.allocate()][:] = content
            pool.publish(block, digest)
            pool.prove(block)
            pool.release([block])
        return True
