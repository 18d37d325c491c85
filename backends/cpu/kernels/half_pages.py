"""The cache in float16.

A page holds one head's 16 positions: keys as [dimension][position], so that lanes are positions,
then values as [position][dimension]. A score is one chain over dimensions and an output one chain
over positions.
"""

from __future__ import annotations

from collections.abc import Sequence

from backends.cpu.kernels.vector import CACHE_LINE, F32, ROW_LANES, Int, Pointer, Value, Variable
from backends.cpu.kernels.workspace import PAGES_AHEAD, PageRange, Workspace
from scheduler.config import BLOCK_SIZE


class HalfPages:
    """Emits the code that writes and reads float16 pages."""

    def __init__(self, head_dim: int) -> None:
        self._head_dim = head_dim
        self._values_at = 2 * BLOCK_SIZE * head_dim
        self.page_bytes = 2 * self._values_at

    def write_query(self, query: Value, target: Pointer) -> None:
        target.store(query)

    def write(self, key: Value, value: Value, page: Pointer, in_page: Int) -> None:
        """Store one position's key and value."""
        halves = key.to_half_bits()
        for dimension in range(self._head_dim):
            (page + in_page * 2 + 2 * BLOCK_SIZE * dimension).store(halves.lane(dimension))
        (page + self._values_at + in_page * (2 * self._head_dim)).store(value.to_half_bits())

    def score(
        self,
        queries: Sequence[Pointer],
        pages: Sequence[Pointer],
        following: Sequence[Pointer],
        with_values: Int,
    ) -> list[list[Value]]:
        """Return the scores of each query against each page, and prefetch the `following` pages."""
        e = pages[0].e
        sums = [[Variable(e.floats(0.0)) for _ in pages] for _ in queries]
        with e.loop(0, self._head_dim, 2) as pair:
            at = pair * (2 * BLOCK_SIZE)
            for page, next_page in zip(pages, following, strict=True):
                e.prefetch(next_page + at)
                e.prefetch(page + with_values * self._values_at + at, near=False)
            for odd in range(2):
                keys = [
                    (page + at + odd * CACHE_LINE // 2).load_halves(ROW_LANES) for page in pages
                ]
                for query, row in zip(queries, sums, strict=True):
                    value = (query + pair * 4 + 4 * odd).load(F32).splat(ROW_LANES)
                    for key, total in zip(keys, row, strict=True):
                        total.add_product(key, value)
        return [[total.get() for total in row] for row in sums]

    def prepare_weights(self, weights: Pointer, page_range: PageRange) -> None:
        """Do nothing: the weights are mixed as they are."""

    def mix(
        self, space: Workspace, page_range: PageRange, starts: Sequence[Value], first: Int
    ) -> list[Value]:
        """Add the weighted values to each query's sums, which are dimensions from `first` on."""
        e = first.e
        dimensions = starts[0].lanes
        spans = [
            range(at, min(at + ROW_LANES, dimensions)) for at in range(0, dimensions, ROW_LANES)
        ]
        part = [(first + span.start, len(span)) for span in spans]
        sums = [[Variable(start.pick(span)) for span in spans] for start in starts]
        with e.loop(page_range.first, page_range.end) as page:
            values, ahead = (
                page_range.page(page + gap) + self._values_at for gap in (0, PAGES_AHEAD)
            )
            with e.loop(0, BLOCK_SIZE) as in_page:
                position = in_page * (2 * self._head_dim)
                for line in range(0, 2 * dimensions, CACHE_LINE):
                    e.prefetch(ahead + position + first * 2 + line)
                loaded = [(values + position + at * 2).load_halves(lanes) for at, lanes in part]
                for query, row in enumerate(sums):
                    weight = (space.scores(query, page) + in_page * 4).load(F32)
                    for value, total in zip(loaded, row, strict=True):
                        total.add_product(value, weight)
        return [Value.joined([total.get() for total in row]) for row in sums]
