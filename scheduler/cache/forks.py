"""Prepares prompts with a long common start, so that the start is computed once."""

from __future__ import annotations

from array import array
from bisect import bisect_left

from scheduler.cache.hashing import hash_full_blocks
from scheduler.sequence import Fork, Sequence


def mark_forks(siblings: list[Sequence], block_size: int) -> None:
    """Hash the sequences, and tell each where it parts from the first. Submit them in this order.

    They must have the same salt and the same media.
    """
    first, *others = siblings
    hashes = hash_full_blocks(first, block_size)
    positions = []
    for sequence in others:
        # Even a copy of the first prompt must compute the position that gives its logits.
        position = common_length(first.tokens, sequence.tokens[: sequence.first_logits_position])
        count, rest = divmod(position, block_size)
        can_copy = rest > 0 and count < len(hashes)
        sequence.fork = Fork(position, hashes[count] if can_copy else None)
        sequence.block_hashes = hashes[:count]
        hash_full_blocks(sequence, block_size)
        positions.append(position)
    if positions:
        first.fork = Fork(min(positions))


def common_length(first: array[int], second: array[int]) -> int:
    """Return how many tokens two prompts have in common at their start."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])
