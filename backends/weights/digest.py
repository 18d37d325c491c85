"""A digest of a model's files, which tells any two sets of weights apart."""

from __future__ import annotations

import contextlib
import json
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import platformdirs

from backends.text.files import read_json
from backends.weights import lora
from backends.weights.in_memory import LentTensors
from backends.weights.open_files import OpenFile, OpenFiles
from backends.weights.weight_files import all_weight_files

# Chunks are hashed apart, so that threads can share one large file.
_CHUNK_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_HASH_BYTES = sha256().digest_size
# File times are coarse. A file that was changed more lately could change again and keep its stamp.
_SETTLED_SECONDS = 3


class _ChunkHashes:
    """Hashes a file's chunks. A large file's hashes are remembered while it is unchanged."""

    def __init__(self, file: OpenFile, pool: Executor) -> None:
        starts = range(0, file.size, _CHUNK_BYTES)
        name = sha256(file.stamp.encode()).hexdigest()
        self._path = platformdirs.user_cache_path("tidemill") / "weight-hashes-1" / name
        is_settled = time.time() - file.changed_at > _SETTLED_SECONDS
        self._is_worth_keeping = len(starts) > 1 and is_settled
        self._remembered = self._recall(len(starts))
        missing = () if self._remembered else starts
        self._futures = [pool.submit(_hash_chunk, file, start) for start in missing]

    def result(self) -> bytes:
        if self._remembered:
            return self._remembered
        hashes = b"".join(future.result() for future in self._futures)
        if self._is_worth_keeping:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(hashes + sha256(hashes).digest())
        return hashes

    def _recall(self, count: int) -> bytes | None:
        try:
            content = self._path.read_bytes()
        except OSError:
            return None
        hashes = content[: count * _HASH_BYTES]
        # Their own hash follows them, which shows a file that is damaged or half written.
        return hashes if content == hashes + sha256(hashes).digest() else None


class WeightsDigest:
    """Hashes a model's files on threads of its own, while it loads. Names do not count."""

    def __init__(
        self,
        model: Path,
        adapter: Path | None,
        opened: OpenFiles,
        threads: int,
        lent: LentTensors | None = None,
    ) -> None:
        self._configs = [model / "config.json"]
        files = all_weight_files(model)
        if adapter:
            self._configs.append(adapter / lora.CONFIG)
            files.append(adapter / lora.WEIGHTS)
        # Loading names a file that is missing.
        present = [opened.at(path) for path in files if path.is_file()]
        self._pool = ThreadPoolExecutor(threads, "tidemill-digest")
        self._files = [_ChunkHashes(file, self._pool) for file in present]
        self._tensors = lent.hashes(self._pool) if lent else []

    def result(self) -> str:
        """Wait for the digest. It covers the config too, which says how the weights are used."""
        config = "".join(json.dumps(read_json(path), sort_keys=True) for path in self._configs)
        digest = sha256(sha256(config.encode()).digest())
        for chunk_hashes in self._files:
            digest.update(chunk_hashes.result())
        for tensor_hash in self._tensors:
            digest.update(tensor_hash.result())
        return digest.hexdigest()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _hash_chunk(file: OpenFile, start: int) -> bytes:
    digest = sha256()
    end = min(start + _CHUNK_BYTES, file.size)
    for offset in range(start, end, _READ_BYTES):
        digest.update(file.read(offset, min(_READ_BYTES, end - offset)).data)
    return digest.digest()
