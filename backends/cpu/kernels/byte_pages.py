"""The cache in 8-bit integers, with a scale for each key and each value.

A page holds one head's 16 positions: keys as [four dimensions][position], values as
[four positions][dimension], then the keys' scales and the values'. Keys and queries are turned by
one fixed rotation, which spreads a large channel over all and leaves their products as they were.

A score is an exact sum of products with a 16-bit query. Weights have 15 bits, with a scale for each
chunk of positions; a chunk's sum is exact too, and an output is one chain over the chunks. Chunks
lie at fixed places in the sequence.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence

from backends.cpu.kernels.dot import (
    LARGEST_BYTE,
    LARGEST_SHORT,
    ShortDots,
    to_integers,
)
from backends.cpu.kernels.vector import (
    CACHE_LINE,
    F32,
    I8,
    I16,
    I32,
    ROUNDER,
    ROW_LANES,
    Int,
    Pointer,
    Value,
    Variable,
    vector,
)
from backends.cpu.kernels.workspace import (
    PAGE_SCORE_BYTES,
    PAGES_AHEAD,
    PageRange,
    Workspace,
)
from scheduler.config import BLOCK_SIZE

# 512 positions, whose largest products just fit 32 bits.
_CHUNK_PAGES = 32
# A page's rounded weights take half of the room of its scores. A chunk's scale follows the first.
_STEP_AT = PAGE_SCORE_BYTES // 2


def _mixed_together(size: int) -> int:
    """Return the size of the Hadamard transform: the largest power of two that divides a head's."""
    return size & -size


def _rotated(values: Value) -> Value:
    """Flip fixed signs, then apply a Hadamard transform that is not normalised."""
    e = values.e
    lanes = range(values.lanes)
    fixed_signs = [-1 if zlib.crc32(b"%d" % lane**3) & 2 else 1 for lane in lanes]
    values = values * e.listed(fixed_signs)
    for power in range(_mixed_together(values.lanes).bit_length() - 1):
        signs = e.listed([-1 if lane & (1 << power) else 1 for lane in lanes])
        values = values * signs + values.pick([lane ^ (1 << power) for lane in lanes])
    return values


@contextlib.contextmanager
def _chunks(page_range: PageRange) -> Iterator[tuple[Int, Int]]:
    """Loop over the chunks that the pages lie in, and yield each one's first and end page."""
    with page_range.first.e.loop(
        page_range.first & -_CHUNK_PAGES, page_range.end, _CHUNK_PAGES
    ) as start:
        yield start.at_least(page_range.first), (start + _CHUNK_PAGES).at_most(page_range.end)


class BytePages:
    """Emits the code that writes and reads 8-bit pages."""

    def __init__(self, head_dim: int) -> None:
        self._head_dim = head_dim
        self._values_at = BLOCK_SIZE * head_dim
        self._key_scales_at = 2 * self._values_at
        self._value_scales_at = self._key_scales_at + 4 * BLOCK_SIZE
        self.page_bytes = self._value_scales_at + 4 * BLOCK_SIZE
        self._largest_query = min(LARGEST_SHORT, (2**31 - 1) // (LARGEST_BYTE * head_dim))

    def write_query(self, query: Value, target: Pointer) -> None:
        """Store a query in 16 bits: 8 would add as much error as the keys have."""
        integers, scale = to_integers(_rotated(query), self._largest_query)
        target.store(ShortDots.arrange(integers))
        (target + 2 * self._head_dim).store(scale / _mixed_together(self._head_dim))

    def write(self, key: Value, value: Value, page: Pointer, position: Int) -> None:
        """Store one position's key and value."""
        integers, scale = to_integers(_rotated(key.saturated()), LARGEST_BYTE)
        quads = integers.convert("trunc", I8).view(vector(I32, self._head_dim // 4))
        for quad in range(quads.lanes):
            (page + position * 4 + 4 * BLOCK_SIZE * quad).store(quads.lane(quad))
        (page + self._key_scales_at + position * 4).store(scale)
        integers, scale = to_integers(value.saturated(), LARGEST_BYTE)
        # Byte by byte, because another thread may be writing the next position.
        first = page + self._values_at + (position & -4) * self._head_dim + (position & 3)
        values = integers.convert("trunc", I8)
        for dimension in range(self._head_dim):
            (first + 4 * dimension).store(values.lane(dimension))
        (page + self._value_scales_at + position * 4).store(scale)

    def score(
        self,
        queries: Sequence[Pointer],
        pages: Sequence[Pointer],
        following: Sequence[Pointer],
        with_values: Int,
    ) -> list[list[Value]]:
        """Return the scores of each query against each page, and prefetch the `following` pages."""
        e = pages[0].e
        lanes = e.isa.lanes
        zero = e.constant(vector(I32, e.isa.lanes), 0)
        columns = [page + 4 * at for page in pages for at in range(0, BLOCK_SIZE, lanes)]
        sums = [[Variable(zero) for _ in columns] for _ in queries]
        for page in following:
            e.prefetch(page + self._key_scales_at)
            e.prefetch(page + self._value_scales_at, near=False)
        with e.loop(0, self._head_dim, 4) as first:
            at = first * BLOCK_SIZE
            for page in following:
                e.prefetch(page + at)
                e.prefetch(page + with_values * self._values_at + at, near=False)
            keys = [column + at for column in columns]
            _add_quads(keys, [query + first * 2 for query in queries], sums)
        scales = [(page + self._key_scales_at).load(F32, BLOCK_SIZE) for page in pages]
        scores = []
        for query, row in zip(queries, sums, strict=True):
            scaled = _floats(row) * Value.joined(scales) * (query + 2 * self._head_dim).load(F32)
            spans = range(0, scaled.lanes, BLOCK_SIZE)
            scores.append([scaled.pick(range(at, at + BLOCK_SIZE)) for at in spans])
        return scores

    def prepare_weights(self, weights: Pointer, page_range: PageRange) -> None:
        """Multiply the weights by the values' scales, and round them."""
        e = weights.e
        with _chunks(page_range) as (first, end):
            peaks = Variable(e.floats(0.0))
            with e.loop(first, end) as page:
                at = weights + page * PAGE_SCORE_BYTES
                scales = (page_range.page(page) + self._value_scales_at).load(F32, ROW_LANES)
                scaled = at.load(F32, ROW_LANES) * scales
                at.store(scaled)
                peaks.set(scaled.at_least(peaks.get()))
            step = (peaks.get().largest() / LARGEST_SHORT).at_least(1e-30)
            inverse = step.match(1.0) / step
            with e.loop(first, end) as page:
                at = weights + page * PAGE_SCORE_BYTES
                shifted = at.load(F32, ROW_LANES) * inverse + ROUNDER
                at.store(ShortDots.arrange(shifted.convert("bitcast", I32) & 0xFFFF))
            (weights + first * PAGE_SCORE_BYTES + _STEP_AT).store(step)

    def mix(
        self, space: Workspace, page_range: PageRange, starts: Sequence[Value], first: Int
    ) -> list[Value]:
        """Add the weighted values to each query's sums, which are dimensions from `first` on."""
        rows = len(starts)
        dimensions = starts[0].lanes
        e = first.e
        size = 4 * dimensions
        # In memory, because the integer sums need all the registers.
        kept = e.stack(rows * size)
        outputs = [kept + query * size for query in range(rows)]
        for output, sums_so_far in zip(outputs, starts, strict=True):
            output.store(sums_so_far)
        with _chunks(page_range) as (start, end):
            zero = e.constant(vector(I32, e.isa.lanes), 0)
            sums = [[Variable(zero) for _ in range(dimensions // e.isa.lanes)] for _ in outputs]
            with e.loop(start, end) as page:
                at = first * 4 + self._values_at
                values, ahead = (page_range.page(page + gap) + at for gap in (0, PAGES_AHEAD))
                with e.loop(0, BLOCK_SIZE, 4) as position:
                    for line in range(0, size, CACHE_LINE):
                        e.prefetch(ahead + position * self._head_dim + line)
                    weights = [space.scores(query, page) + position * 2 for query in range(rows)]
                    vectors = range(0, size, 4 * e.isa.lanes)
                    _add_quads(
                        [values + position * self._head_dim + at for at in vectors], weights, sums
                    )
            for query, (output, row) in enumerate(zip(outputs, sums, strict=True)):
                step = (space.scores(query, start) + _STEP_AT).load(F32)
                output.store(_floats(row).fma(step, output.load(F32, dimensions)))
        return [output.load(F32, dimensions) for output in outputs]


def _add_quads(
    columns: Sequence[Pointer], rows: Sequence[Pointer], sums: Sequence[Sequence[Variable]]
) -> None:
    """Add the products of four bytes in each lane of a column with a row's four 16-bit numbers."""
    lanes = columns[0].e.isa.lanes
    dots = [ShortDots([total.get() for total in row]) for row in sums]
    for word in range(2):
        operands = [
            ShortDots.signed_operand(column.load(I16, 2 * lanes), word) for column in columns
        ]
        for row_dots, row in zip(dots, rows, strict=True):
            row_dots.add(operands, (row + 4 * word).load(I32).splat(lanes), word)
    for row_dots, totals in zip(dots, sums, strict=True):
        for total, value in zip(totals, row_dots.totals(), strict=True):
            total.set(value)


def _floats(sums: Sequence[Variable]) -> Value:
    return Value.joined([total.get().convert("sitofp", F32) for total in sums])
