"""A digest of a model's files, which tells any two sets of weights apart."""

from __future__ import annotations

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError

# Pieces are hashed apart, so that threads can share one large file.
_PIECE_BYTES, _READ_BYTES = 64 << 20, 1 << 20


class WeightsDigest:
    """Computed beside the loading, on threads of its own. The files' names do not count."""

    def __init__(self, files: Sequence[Path], settings: Any, threads: int) -> None:
        self._settings = json.dumps(settings, sort_keys=True).encode()
        self._pool = ThreadPoolExecutor(threads, "tidemill-digest")
        self._pieces = [
            self._pool.submit(_hash_piece, path, start)
            for path in files
            for start in range(0, path.stat().st_size, _PIECE_BYTES)
        ]

    def result(self) -> str:
        pieces = (piece.result() for piece in self._pieces)
        return sha256(b"".join([sha256(self._settings).digest(), *pieces])).hexdigest()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _hash_piece(path: Path, start: int) -> bytes:
    digest = sha256()
    try:
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_PIECE_BYTES // _READ_BYTES):
                digest.update(file.read(_READ_BYTES))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    return digest.digest()
