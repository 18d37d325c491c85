"""Embeddings of hashed n-grams. The table has tens of gigabytes, and stays on the disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from backends.weights.tensors import StoredTensor
from scheduler.step import Slice


@dataclass(frozen=True)
class NgramHashing:
    """Gives each head a row for the n-gram that ends in a token. The 2-grams' heads come first."""

    # For the token itself, and for each one before it.
    multipliers: tuple[int, ...]
    # Each head's rows of the table.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    # No n-gram reaches back past this token. It also stands for what lies before the first.
    separator: int

    def rows(self, tokens: Sequence[int], start: int, end: int) -> NDArray[np.int64]:
        """Return the table's rows for these positions of a sequence, as [position, head]."""
        longest = len(self.multipliers)
        first = max(0, start - longest + 1)
        padding = [self.separator] * (longest - 1 - (start - first))
        history = np.array([*padding, *tokens[first:end]], np.int64)

        hashed = history[longest - 1 :] * self.multipliers[0]
        is_cut_off = np.zeros(end - start, bool)
        hashes = []
        for distance in range(1, longest):
            earlier = history[longest - 1 - distance : -distance]
            is_cut_off |= earlier == self.separator
            earlier = np.where(is_cut_off, self.separator, earlier)
            hashed = hashed ^ (earlier * self.multipliers[distance])
            hashes.append(hashed)
        of_heads = np.repeat(np.stack(hashes, 1), len(self.sizes) // len(hashes), 1)
        return np.asarray(of_heads % self.sizes + self.offsets)


@dataclass(frozen=True)
class NgramTable:
    hashing: NgramHashing
    # The table's rows, in parts.
    shards: tuple[StoredTensor, ...]
    scale: float = 1.0

    @property
    def width(self) -> int:
        return len(self.hashing.sizes) * self.shards[0].shape[1]

    def embed(self, step: Sequence[Slice]) -> NDArray[np.float32]:
        """Return a row for each token of a step."""
        if not step:
            return np.empty((0, self.width), np.float32)
        of_slices = [self.hashing.rows(each.tokens, each.start, each.end) for each in step]
        wanted = np.concatenate(of_slices).ravel()
        starts = np.cumsum([0, *(shard.shape[0] for shard in self.shards)])
        shard_numbers = np.searchsorted(starts, wanted, side="right") - 1
        values = np.empty((len(wanted), self.shards[0].shape[1]), np.float32)
        for number in np.unique(shard_numbers):
            is_here = shard_numbers == number
            values[is_here] = self.shards[number].look_up(wanted[is_here] - starts[number])
        return values.reshape(-1, self.width) * np.float32(self.scale)
