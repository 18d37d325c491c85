"""The chained hashes by which the prefix cache knows a block."""

from __future__ import annotations

from hashlib import sha256

from scheduler.sequence import Sequence


def hash_full_blocks(sequence: Sequence, block_size: int) -> list[bytes]:
    """Bring the sequence's block hashes up to date, and return them.

    A hash covers its block's tokens and media, and all that comes before them.
    """
    hashes = sequence.block_hashes
    full_blocks = (len(sequence.tokens) - sequence.drafted) // block_size
    for index in range(len(hashes), full_blocks):
        parent = hashes[-1] if hashes else sha256(b"salt" + sequence.salt).digest()
        tokens = sequence.tokens[index * block_size : (index + 1) * block_size]
        media = [
            digest for position, digest in sequence.media_hashes if position // block_size == index
        ]
        hashes.append(sha256(b"".join([parent, tokens.tobytes(), *media])).digest())
    return hashes


def reusable_hashes(sequence: Sequence, block_size: int) -> list[bytes]:
    """Return the hashes of the blocks that the sequence may take from the prefix cache."""
    count = sequence.first_logits_position // block_size
    return hash_full_blocks(sequence, block_size)[:count]
