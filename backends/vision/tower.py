"""Runs a vision tower beside the decoder, with the same bits whatever else is running."""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from backends.vision.encoder import Encoder, Tile

Values: TypeAlias = NDArray[np.float32]


class Tower:
    """Each tile is encoded alone and on one thread, because the order of torch's sums depends
    on both the batch and the thread count. Several tiles run side by side instead."""

    def __init__(self, encoder: Encoder, threads: int, cache_bytes: int) -> None:
        self.encoder, self._threads = encoder, threads
        self._pool = _single_threaded_workers(threads)
        self._cache = _Cache(cache_bytes)
        self._job = job = threading.local()
        for module in encoder.tower.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda *_: job.check_wanted())

    def encode(
        self, tiles: Sequence[Tile], salt: bytes, check_wanted: Callable[[], None]
    ) -> list[Values]:
        """`check_wanted` raises to stop the work. Only callers with one `salt` share results."""
        distinct = {tile.digest: tile for tile in tiles}
        found = {digest: self._cache.get((salt, digest)) for digest in distinct}
        results = {digest: values for digest, values in found.items() if values is not None}
        missing = deque(tile for digest, tile in distinct.items() if digest not in results)
        running: deque[tuple[bytes, Future[Values]]] = deque()
        while missing or running:
            # A few at a time, so that a large image takes turns with other requests.
            while missing and len(running) < self._threads:
                tile = missing.popleft()
                future = self._pool.submit(self._encode, tile, salt, check_wanted)
                running.append((tile.digest, future))
            digest, future = running.popleft()
            results[digest] = future.result()
        return [results[tile.digest] for tile in tiles]

    def unused_cache_bytes(self) -> int:
        return max(0, self._cache.room)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _encode(self, tile: Tile, salt: bytes, check_wanted: Callable[[], None]) -> Values:
        check_wanted()
        if (values := self._cache.get((salt, tile.digest))) is None:
            self._job.check_wanted = check_wanted
            with torch.inference_mode():
                values = np.ascontiguousarray(self.encoder.encode(tile).numpy())
            self._cache.put((salt, tile.digest), values)
        return values


def _single_threaded_workers(count: int) -> ThreadPoolExecutor:
    pool, everyone = ThreadPoolExecutor(count, "tidemill-vision"), threading.Barrier(count)

    def settle(_: int) -> None:
        torch.get_num_threads()  # A thread's first call adopts the process's setting.
        torch.set_num_threads(1)
        everyone.wait()

    # The setting is each thread's own, but the latest one is also the default of new threads.
    default = torch.get_num_threads()
    list(pool.map(settle, range(count)))
    torch.set_num_threads(default)
    return pool


class _Cache:
    """A chat sends its images again with every turn."""

    def __init__(self, capacity: int) -> None:
        self.room = capacity
        self._entries: OrderedDict[tuple[bytes, bytes], Values] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: tuple[bytes, bytes]) -> Values | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: tuple[bytes, bytes], values: Values) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = values
                self.room -= values.nbytes
            while self.room < 0:
                self.room += self._entries.popitem(last=False)[1].nbytes
