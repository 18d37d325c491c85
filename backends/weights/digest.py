"""A digest of a model's files, which tells any two sets of weights apart."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from backends.contract.errors import UnsupportedModelError
from backends.text.files import read_json
from backends.weights import lora
from backends.weights.open_files import OpenFile, OpenFiles
from backends.weights.safetensors import shards

# Chunks are hashed apart, so that threads can share one large file.
_CHUNK_BYTES = 64 << 20
_READ_BYTES = 1 << 20


class WeightsDigest:
    """Hashes a model's files on threads of its own, while it loads. Names do not count."""

    def __init__(self, model: Path, adapter: Path | None, opened: OpenFiles, threads: int) -> None:
        self._configs = [model / "config.json"]
        files = weight_files(model)
        if adapter:
            self._configs.append(adapter / lora.CONFIG)
            files.append(adapter / lora.WEIGHTS)
        # Loading names a file that is missing.
        present = [opened.at(path) for path in files if path.is_file()]
        self._pool = ThreadPoolExecutor(threads, "tidemill-digest")
        self._chunk_hashes = [
            self._pool.submit(_hash_chunk, file, start)
            for file in present
            for start in range(0, file.size, _CHUNK_BYTES)
        ]

    def result(self) -> str:
        """Wait for the digest. It covers the config too, which says how the weights are used."""
        config = "".join(json.dumps(read_json(path), sort_keys=True) for path in self._configs)
        digest = sha256(sha256(config.encode()).digest())
        for chunk_hash in self._chunk_hashes:
            digest.update(chunk_hash.result())
        return digest.hexdigest()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def weight_files(model: Path) -> list[Path]:
    """Return the files that hold the weights of a folder or of a GGUF model."""
    if model.is_file():
        from backends.weights.gguf.reader import parts_of

        return parts_of(model)
    try:
        return shards(model)
    except UnsupportedModelError:
        return sorted(model.glob("*.bin"))


def _hash_chunk(file: OpenFile, start: int) -> bytes:
    digest = sha256()
    end = min(start + _CHUNK_BYTES, file.size)
    for offset in range(start, end, _READ_BYTES):
        digest.update(file.read(offset, min(_READ_BYTES, end - offset)).data)
    return digest.digest()
