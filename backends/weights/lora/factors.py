"""An adapter that is not merged, in the layout that both runners read.

Its factors are 16-bit integers, with one scale for each rank. With many adapters in a step their
bytes are a good part of all that is read, so float32 would slow the step.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.weights.lora.update import Update
from scheduler.arithmetic import round_up

MAX_RANK = 512
# Zeros pad ranks and widths to multiples of these.
RANKS_AT_ONCE = 4
TILE_COLUMNS = 32
_ALIGNMENT = 64
_LARGEST = np.iinfo(np.int16).max


@dataclass(frozen=True)
class Factors:
    """Where one matrix's factors lie in an adapter's memory, in bytes."""

    rank: int
    # float32, as [rank].
    scales: int
    # [rank, inputs].
    down: int
    # [tile, rank, TILE_COLUMNS].
    up: int
    end: int


class PackedAdapter:
    """The factors of some matrices, by their names in the decoder. It never changes."""

    def __init__(self, updates: Mapping[str, Update]) -> None:
        self.factors = _lay_out(updates)
        self.size = packed_bytes(updates)
        spacious = np.zeros(self.size + _ALIGNMENT, np.uint8)
        start = -spacious.ctypes.data % _ALIGNMENT
        self.memory = spacious[start : start + self.size]
        for name, factors in self.factors.items():
            self._fill(name, factors, updates[name])
        digest = sha256(repr(self.factors).encode())
        digest.update(self.memory.data)
        self.digest = digest.digest()

    def _fill(self, name: str, factors: Factors, update: Update) -> None:
        down, down_steps = _as_integers(name, update.right.floats(), factors.rank)
        up, up_steps = _as_integers(name, update.left.floats().T, factors.rank)
        exact_scales = update.scale * down_steps * up_steps
        if not (np.abs(exact_scales) <= np.finfo(np.float32).max).all():
            raise StartupError(f"the adapter's update of {name} is too large, or not a number")
        scales = exact_scales.astype(np.float32)
        tiles = up.reshape(factors.rank, -1, TILE_COLUMNS).transpose(1, 0, 2)
        for start, values in ((factors.scales, scales), (factors.down, down), (factors.up, tiles)):
            self.memory[start : start + values.nbytes] = values.ravel().view(np.uint8)


def with_digest(salt: bytes, adapter: PackedAdapter | None) -> bytes:
    """Return a prefix cache's salt under which only sequences with this adapter share blocks."""
    return salt + adapter.digest if adapter else salt


def packed_bytes(updates: Mapping[str, Update]) -> int:
    return max((factors.end for factors in _lay_out(updates).values()), default=0)


def _lay_out(updates: Mapping[str, Update]) -> dict[str, Factors]:
    layout = {}
    scales = 0
    for name, update in updates.items():
        outputs, rank = update.left.shape
        if rank > MAX_RANK:
            raise StartupError(f"the adapter has rank {rank}; over {MAX_RANK}, serve it merged")
        rank = round_up(rank, RANKS_AT_ONCE)
        down = scales + round_up(4 * rank, _ALIGNMENT)
        up = down + 2 * rank * round_up(update.right.shape[1], TILE_COLUMNS)
        end = up + 2 * rank * round_up(outputs, TILE_COLUMNS)
        layout[name] = Factors(rank, scales, down, up, end)
        scales = end
    return layout


def _as_integers(
    name: str, rows: NDArray[np.float32], rank: int
) -> tuple[NDArray[np.int16], NDArray[np.float64]]:
    """Return a factor's padded rows as integers, and the step of each row."""
    if not np.isfinite(rows).all():
        raise StartupError(f"the adapter's factors of {name} have a value that is not finite")
    padded = np.zeros((rank, round_up(rows.shape[1], TILE_COLUMNS)))
    padded[: len(rows), : rows.shape[1]] = rows
    steps = np.abs(padded).max(axis=1) / _LARGEST
    divisors = np.where(steps > 0, steps, 1)
    return np.rint(padded / divisors[:, None]).astype(np.int16), steps
