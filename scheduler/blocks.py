"""A pool of KV blocks or of state slots, with reference counts and a prefix cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

from scheduler.sequence import Sequence


def hash_full_blocks(sequence: Sequence, block_size: int) -> list[bytes]:
    """Bring the sequence's chain of hashes up to date: each covers all tokens before it."""
    hashes = sequence.block_hashes
    for index in range(len(hashes), (len(sequence.tokens) - sequence.drafted) // block_size):
        parent = hashes[-1] if hashes else sha256(b"salt" + sequence.salt).digest()
        tokens = sequence.tokens[index * block_size : (index + 1) * block_size]
        marks = [mark for at, mark in sequence.marks if at // block_size == index]
        hashes.append(sha256(b"".join([parent, tokens.tobytes(), *marks])).digest())
    return hashes


@dataclass(frozen=True, eq=False, slots=True)
class Proof:
    """Stands for as long as the block holds what its hash says."""

    block: int


class BlockPool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._references: dict[int, int] = {}
        self._never_used = 0
        self._empty: list[int] = []
        self._idle_cached: OrderedDict[int, None] = OrderedDict()
        self._idle_minor: OrderedDict[int, None] = OrderedDict()
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}
        # By hash, for other threads that copy blocks.
        self.proofs: dict[bytes, Proof] = {}

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def free(self) -> int:
        return self.capacity - len(self._references)

    @property
    def cached(self) -> int:
        return len(self._block_of_hash)

    def allocate(self) -> int:
        # Empty blocks come before untouched ones, so memory is touched only as it is needed.
        if self._empty:
            block = self._empty.pop()
        elif self._never_used < self.capacity:
            block = self._never_used
            self._never_used += 1
        else:
            crowded = 2 * len(self._idle_minor) >= self.capacity
            block = next(iter(self._idle_minor if crowded else self._idle_cached))
            self._wake(block)
            self.forget(block)
        self._references[block] = 1
        return block

    def release(self, block_table: Iterable[int], *, minor: bool = False) -> None:
        """`minor` blocks are less likely to be wanted again. Once they fill half of the pool
        they only displace each other, so one long prompt cannot flush everything else."""
        # Last block first: a prefix is then evicted from its end, and its start stays useful.
        for block in reversed(list(block_table)):
            self._references[block] -= 1
            if self._references[block]:
                continue
            del self._references[block]
            if block in self._hash_of_block:
                self._idle_cached[block] = None
                if minor:
                    self._idle_minor[block] = None
            else:
                self._empty.append(block)

    def find(self, digest: bytes) -> int | None:
        return self._block_of_hash.get(digest)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in hashes:
            if (block := self._block_of_hash.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def holders(self, block: int) -> int:
        return self._references[block]

    def count_in_use(self, blocks: Iterable[int]) -> int:
        return sum(block in self._references for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._wake(block)
            self._references[block] = self._references.get(block, 0) + 1

    def publish(self, block: int, digest: bytes) -> bool:
        """Offer a full block to later sequences, unless its twin is on offer already."""
        if digest in self._block_of_hash:
            return False
        self._block_of_hash[digest] = block
        self._hash_of_block[block] = digest
        return True

    def prove(self, block: int) -> None:
        """A published block has been computed."""
        self.proofs[self._hash_of_block[block]] = Proof(block)

    def forget(self, block: int) -> None:
        """Take a block that is not idle out of the prefix cache."""
        del self._block_of_hash[digest := self._hash_of_block.pop(block)]
        self.proofs.pop(digest, None)

    def discard(self, digest: bytes) -> None:
        """Empty the block with this hash, unless it is gone or in use."""
        if (block := self.find(digest)) is not None and block in self._idle_cached:
            self._wake(block)
            self.forget(block)
            self._empty.append(block)

    def _wake(self, block: int) -> None:
        self._idle_cached.pop(block, None)
        self._idle_minor.pop(block, None)
