"""Keeps a model's prefix cache on disk, and brings it back for the prompts that need it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.contract.identity import kv_cache_identity
from backends.contract.sizes import parse_size
from backends.runtime.cache_files import CacheFiles
from backends.runtime.draft_graph import draft_model_options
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
_MOST_PREFIXES_WAITING = 1024
_LAST_WRITES_SECONDS = 5.0


class DiskCache:
    """Offloads computed prefixes on a thread of its own, and restores them on its caller's."""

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
        if draft_model_options(options):
            # Its keys lie in the same blocks.
            scope += f" {options.draft_model}"
        self._files = CacheFiles(
            options.kv_cache_dir, parse_size(options.kv_cache_dir_size), scope, sizes
        )
        self._scheduler = scheduler
        self._block_size = scheduler.config.block_size
        self._offloader = Offloader(
            scheduler.cache, loaded.regions, self._files, engine.between_steps
        )
        self._restored_tokens = 0
        # The block hashes of each prefix to write, and None at the end.
        self._prefixes: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="tidemill-disk", daemon=True)
        self._writer.start()
        scheduler.cache.on_computed = self._offload_later

    def is_worth_restoring(self, sequence: Sequence) -> bool:
        return sequence.given_length >= LEAST_TOKENS

    def restore(self, sequences: Iterable[Sequence]) -> None:
        """Read the prefixes of sequences that are about to be submitted. This blocks."""
        seconds_per_block = self._block_size * self._scheduler.seconds_per_token
        # The choices of one prompt end in the same hash.
        restored = set()
        for sequence in filter(self.is_worth_restoring, sequences):
            hashes = reusable_hashes(sequence, self._block_size)
            if hashes and hashes[-1] not in restored:
                restored.add(hashes[-1])
                blocks = self._offloader.restore(hashes, seconds_per_block, sequence.whole_runs)
                self._restored_tokens += blocks * self._block_size

    def added_to(self, stats: Stats) -> Stats:
        """Return the engine's counts with ours."""
        return replace(
            stats,
            disk_restored_tokens=self._restored_tokens,
            disk_written_bytes=self._files.written_bytes,
            disk_errors=self._files.errors,
        )

    def close(self) -> None:
        """Finish writing, once the engine has stopped. What is not written in time is dropped."""
        self._prefixes.put(None)
        self._writer.join(_LAST_WRITES_SECONDS)
        # The memory is about to be given back, so nothing in it may pass for a block any more.
        for pool in self._scheduler.cache.pools.values():
            pool.computed.clear()

    def _offload_later(self, hashes: list[bytes]) -> None:
        is_long_enough = len(hashes) * self._block_size >= LEAST_TOKENS
        if is_long_enough and self._prefixes.qsize() < _MOST_PREFIXES_WAITING:
            self._prefixes.put(hashes)

    def _write(self) -> None:
        for hashes in iter(self._prefixes.get, None):
            self._offloader.offload(hashes)
