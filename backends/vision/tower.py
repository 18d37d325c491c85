"""Encodes tiles beside the decoder, and remembers their features."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from backends.contract.errors import UnavailableError
from backends.models.encoder import EncoderRunner
from backends.vision.processor import Processor
from backends.vision.tiles import Tile

# [token, level, width]
FeatureValues: TypeAlias = NDArray[np.float32]


class Tower:
    """Encodes one tile at a time, on all of its runner's threads. Requests take turns by tiles."""

    def __init__(self, processor: Processor, runner: EncoderRunner, cache_bytes: int) -> None:
        self.processor = processor
        self.fingerprint = runner.fingerprint
        self._runner = runner
        self._queue = ThreadPoolExecutor(1, "tidemill-vision")
        self._is_closing = False
        # By salt and digest. A chat sends its images again with every turn.
        self._cache: LRUCache[tuple[bytes, bytes], FeatureValues] = LRUCache(
            cache_bytes, getsizeof=lambda values: values.nbytes
        )
        self._cache_lock = threading.Lock()

    def encode(
        self, tiles: Sequence[Tile], salt: bytes, raise_if_cancelled: Callable[[], None]
    ) -> list[FeatureValues]:
        """Return each tile's features. Only requests with one `salt` share them.

        `raise_if_cancelled` raises to stop the work.
        """
        distinct = {tile.digest: tile for tile in tiles}
        # All are looked up first, since encoding one tile may evict another.
        cached = {digest: self._look_up(tile, salt) for digest, tile in distinct.items()}
        features = {digest: values for digest, values in cached.items() if values is not None}
        for digest, tile in distinct.items():
            if digest not in features:
                turn = self._queue.submit(self._take_turn, tile, salt, raise_if_cancelled)
                features[digest] = turn.result()
        return [features[tile.digest] for tile in tiles]

    def unused_cache_bytes(self) -> int:
        return int(self._cache.maxsize - self._cache.currsize)

    def close(self) -> None:
        self._is_closing = True
        # The weights cannot be freed under a run, which stops at its next check.
        self._queue.shutdown()
        self._runner.close()

    def _take_turn(
        self, tile: Tile, salt: bytes, raise_if_cancelled: Callable[[], None]
    ) -> FeatureValues:
        def check() -> None:
            if self._is_closing:
                raise UnavailableError("the model is being unloaded")
            raise_if_cancelled()

        check()
        # Another request may have encoded the tile while this one waited.
        values = self._look_up(tile, salt)
        if values is None:
            values = self._run(tile, check)
            self._remember(tile, salt, values)
        return values

    def _run(self, tile: Tile, raise_if_cancelled: Callable[[], None]) -> FeatureValues:
        """Encode a tile, and stack the tower's outputs, which are its levels of features."""
        outputs = self._runner.run(self.processor.tower_inputs(tile), raise_if_cancelled)
        return np.stack(list(outputs.values()), axis=1)

    def _look_up(self, tile: Tile, salt: bytes) -> FeatureValues | None:
        with self._cache_lock:
            return self._cache.get((salt, tile.digest))

    def _remember(self, tile: Tile, salt: bytes, values: FeatureValues) -> None:
        if values.nbytes <= self._cache.maxsize:
            with self._cache_lock:
                self._cache[salt, tile.digest] = values
