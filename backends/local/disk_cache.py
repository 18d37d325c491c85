"""Keeps a model's prefix cache on disk, and brings it back for the prompts that need it."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.contract.identity import kv_cache_identity
from backends.contract.sizes import parse_size
from backends.runtime.cache_files import CacheFiles
from backends.runtime.loaded import LoadedRunner
from backends.runtime.options import LocalOptions
from scheduler.cache.hashing import reusable_hashes
from scheduler.cache.offload import Offloader
from scheduler.policy import Scheduler
from scheduler.sequence import Sequence
from scheduler.stats import Stats
from scheduler.thread import EngineThread

# Shorter sequences are quickly computed, and would only wear the disk.
LEAST_TOKENS = 256
_MOST_CHAINS_WAITING = 1024
_LAST_WRITES_SECONDS = 5.0


class DiskCache:
    def __init__(
        self,
        options: LocalOptions,
        loaded: LoadedRunner,
        identity_parts: Mapping[str, str],
        scheduler: Scheduler,
        engine: EngineThread,
    ) -> None:
        assert options.kv_cache_dir is not None
        if not loaded.regions:
            raise StartupError("kv_cache_dir needs a model on our CPU kernels, in one process")
        if not scheduler.config.enable_prefix_caching:
            raise StartupError("kv_cache_dir needs prefix caching, which an encoder cannot have")
        sizes = {part: region.item_bytes for part, region in loaded.regions.items()}
        identity = kv_cache_identity(loaded.fingerprint, identity_parts)
        scope = f"{identity} {list(scheduler.config.cache_groups)} {sizes}"
        self._files = CacheFiles(
            options.kv_cache_dir, parse_size(options.kv_cache_dir_size), scope, sizes
        )
        self._scheduler, self._block_size = scheduler, scheduler.config.block_size
        self._offloader = Offloader(
            scheduler.cache, loaded.regions, self._files, engine.between_steps
        )
        self._restored_tokens = 0
        self._chains: queue.Queue[list[bytes] | None] = queue.Queue(_MOST_CHAINS_WAITING)
        self._writer = threading.Thread(target=self._write, name="tidemill-disk", daemon=True)
        self._writer.start()
        scheduler.cache.on_computed = self._keep_later

    def restore(self, sequences: Iterable[Sequence]) -> None:
        """Blocks. Call it before the sequences are submitted."""
        size, seen = self._block_size, set()
        for sequence in sequences:
            hashes = reusable_hashes(sequence, size)
            if hashes and hashes[-1] not in seen:
                seen.add(hashes[-1])
                spared = self._offloader.restore(hashes, size * self._scheduler.seconds_per_token)
                self._restored_tokens += size * spared

    def added_to(self, stats: Stats) -> Stats:
        return replace(
            stats,
            disk_restored_tokens=self._restored_tokens,
            disk_written_bytes=self._files.written_bytes,
            disk_errors=self._files.errors,
        )

    def close(self) -> None:
        """Call once the engine has stopped. What is not written in time is dropped."""
        with contextlib.suppress(queue.Full):
            self._chains.put_nowait(None)
        self._writer.join(_LAST_WRITES_SECONDS)
        # The memory is about to be given back, so nothing in it may pass for a block any more.
        for pool in self._scheduler.cache.pools.values():
            pool.computed.clear()
        with contextlib.suppress(queue.Full):
            self._chains.put(None, timeout=_LAST_WRITES_SECONDS)

    def _keep_later(self, hashes: list[bytes]) -> None:
        if len(hashes) * self._block_size >= LEAST_TOKENS:
            with contextlib.suppress(queue.Full):
                self._chains.put_nowait(hashes)

    def _write(self) -> None:
        while (hashes := self._chains.get()) is not None:
            self._offloader.offload(hashes)
