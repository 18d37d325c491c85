"""Where a tile of queries keeps its scores, and the pages of the cache that it sees.

A workspace holds each query's offset in the step's rows, then each one's normaliser, then each
one's scores, which become its weights.
"""

from __future__ import annotations

from dataclasses import dataclass

from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.vector import F32, I32, I64, Int, Pointer, Value
from scheduler.config import BLOCK_SIZE

BUNDLE_TILES = 4
FACTORS_AT = 64
SCORES_AT = 128
PAGE_SCORE_BYTES = 4 * BLOCK_SIZE
# Scoring starts the values on their way, but those of a long context leave the cache again.
PAGES_AHEAD = 6


def score_stride(isa: Isa, context_length: int) -> int:
    """Return the bytes from one query's scores to the next query's."""
    pages = context_length // BLOCK_SIZE + 1 + isa.attention_vectors
    return (pages | 1) * PAGE_SCORE_BYTES  # Odd, so that rows fall in different cache sets.


def workspace_bytes(isa: Isa, context_length: int) -> int:
    return SCORES_AT + isa.attention_rows * score_stride(isa, context_length)


@dataclass(frozen=True)
class Workspace:
    """Emits the addresses of a workspace's fields."""

    address: Pointer
    stride: Int

    def offsets(self, count: int) -> list[Value]:
        return [(self.address + 8 * query).load(I64) for query in range(count)]

    def factor(self, query: int) -> Value:
        return (self.address + FACTORS_AT + 4 * query).load(F32)

    def scores(self, query: int, page: Int) -> Pointer:
        return self.address + SCORES_AT + self.stride * query + page * PAGE_SCORE_BYTES


@dataclass(frozen=True)
class PageRange:
    """Pages `first` to `end` of one head in one sequence."""

    cache: Pointer
    table: Pointer
    block_stride: Int
    first: Int
    end: Int

    def page(self, index: Int) -> Pointer:
        """Return a page's address. Past the end, it is the last page again."""
        block = (self.table + index.at_most(self.end - 1) * 4).load(I32)
        return self.cache + block.convert("sext", I64) * self.block_stride
