"""Offloads cached blocks and snapshots to a store, such as a disk, behind the engine's back."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from scheduler.cache.coordinator import Cache
from scheduler.cache.manager import CacheKey, CacheManager, Lookup
from scheduler.whole_runs import NO_RUNS, WholeRuns

# The engine copies about so much between two steps.
_BATCH_BYTES = 32 << 20
# A damaged item ends a prefix, but an earlier snapshot may still be of use.
_ATTEMPTS = 3


class Store(Protocol):
    """Where offloaded items go. Those of the lowest rank are evicted first. No method raises."""

    def has(self, key: CacheKey) -> bool: ...

    def read(self, key: CacheKey) -> bytes | memoryview | None:
        """Return an item's content, or None if it is gone. A damaged item is removed."""

    def renew(self, key: CacheKey, rank: float) -> bool:
        """Give an item a new rank. Return False if the store lacks it."""

    def write(self, key: CacheKey, content: bytes, rank: float) -> bool:
        """Store an item. Return False if that failed, or if there is no room at this rank."""


@dataclass(frozen=True)
class Region:
    """The memory behind one cache group, indexed by block or slot."""

    memory: memoryview
    item_bytes: int

    def __getitem__(self, index: int) -> memoryview:
        return self.memory[index * self.item_bytes : (index + 1) * self.item_bytes]


class Offloader:
    """Copies items between the cache and a store.

    Its public methods block, so they are for any thread but the engine's. They only read the
    pools, and have `between_steps` run each change on the engine thread.
    """

    def __init__(
        self,
        cache: Cache,
        regions: Mapping[str, Region],
        store: Store,
        between_steps: Callable[[Callable[[], bool]], Future[bool]],
    ) -> None:
        self._cache = cache
        self._pools = cache.pools
        self._regions = regions
        self._store = store
        self._between_steps = between_steps
        # A running average of the store's speed in reading.
        self._seconds_per_byte = 0.0

    def offload(self, hashes: list[bytes]) -> None:
        """Store all that the cache still has of the prefix with these hashes."""
        now = time.time()
        for index, digest in enumerate(hashes):
            # A prefix is evicted from its end, so that its start stays useful.
            rank = now - index * 1e-6
            for group in self._pools:
                key = CacheKey(group, digest)
                if self._store.renew(key, rank):
                    continue
                content = self._copy(key)
                if content is not None and not self._store.write(key, content, rank):
                    return

    def restore(
        self, hashes: list[bytes], seconds_per_block: float, runs: WholeRuns = NO_RUNS
    ) -> int:
        """Read a prefix back into the cache, and return how many blocks that saves computing.

        Nothing is read if computing is faster. `seconds_per_block` is its speed, or 0 if unknown.
        """
        in_memory = self._resumable_in_memory(hashes, runs)
        for _ in range(_ATTEMPTS):
            match = self._cache.match(hashes, runs, self._lookup_anywhere)
            if match.resumable <= in_memory:
                break
            keys = self._cache.keys_to_reuse(hashes, match)
            compute_seconds = (match.resumable - in_memory) * seconds_per_block
            if 0 < compute_seconds < self._read_seconds(keys):
                # So that one slow spell does not rule the store out for good.
                self._seconds_per_byte *= 0.8
                break
            if self._load(keys):
                break
        return max(0, self._resumable_in_memory(hashes, runs) - in_memory)

    def _copy(self, key: CacheKey) -> bytes | None:
        """Copy an item out of the cache. Return None if the engine reuses it meanwhile."""
        computed = self._pools[key.group].computed
        before = computed.get(key.digest)
        if before is None:
            return None
        content = bytes(self._regions[key.group][before.block])
        return content if computed.get(key.digest) is before else None

    def _is_in_memory(self, key: CacheKey) -> bool:
        return self._pools[key.group].holds(key.digest)

    def _resumable_in_memory(self, hashes: list[bytes], runs: WholeRuns) -> int:
        return self._cache.match(hashes, runs, lambda manager: manager.pool.holds).resumable

    def _lookup_anywhere(self, manager: CacheManager) -> Lookup:
        def is_cached(digest: bytes) -> bool:
            return manager.pool.holds(digest) or self._store.has(CacheKey(manager.name, digest))

        return is_cached

    def _read_seconds(self, keys: list[CacheKey]) -> float:
        missing = [key for key in keys if not self._is_in_memory(key)]
        size = sum(self._regions[key.group].item_bytes for key in missing)
        return size * self._seconds_per_byte

    def _load(self, keys: list[CacheKey]) -> bool:
        """Bring these items into the cache, as far as they fit. Return False if one is damaged."""
        self._between_steps(partial(self._touch, keys)).result()
        for batch in self._batches(keys):
            contents = self._read(batch)
            did_fit = self._between_steps(partial(self._insert, contents)).result()
            if not did_fit:
                break
            if len(contents) < len(batch):
                return False
        return True

    def _batches(self, keys: list[CacheKey]) -> Iterator[list[CacheKey]]:
        batch: list[CacheKey] = []
        size = 0
        for key in keys:
            if self._is_in_memory(key):
                continue
            batch.append(key)
            size += self._regions[key.group].item_bytes
            if size >= _BATCH_BYTES:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _read(self, keys: list[CacheKey]) -> dict[CacheKey, bytes | memoryview]:
        """Read items from the store, up to the first that cannot be read."""
        started = time.perf_counter()
        contents = {}
        for key in keys:
            content = self._store.read(key)
            if content is None:
                break
            contents[key] = content
        size = sum(len(content) for content in contents.values())
        if size:
            seconds_per_byte = (time.perf_counter() - started) / size
            self._seconds_per_byte = (self._seconds_per_byte + seconds_per_byte) / 2
        return contents

    def _touch(self, keys: list[CacheKey]) -> bool:
        """Mark a prefix's cached items as just used, so that its other items do not evict them."""
        for key in reversed(keys):
            pool = self._pools[key.group]
            block = pool.find(key.digest)
            if block is not None:
                pool.share([block])
                pool.release([block])
        return True

    def _insert(self, contents: Mapping[CacheKey, bytes | memoryview]) -> bool:
        """Put items into the prefix cache. Return False if running sequences leave no room."""
        for key, content in contents.items():
            pool = self._pools[key.group]
            if pool.holds(key.digest):
                continue
            if not pool.free:
                return False
            block = pool.allocate()
            self._regions[key.group][block][:] = content
            pool.publish(block, key.digest)
            pool.mark_computed(block)
            pool.release([block])
        return True
