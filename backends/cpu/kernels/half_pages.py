"""The cache in float16.

A page holds one head's 16 positions: keys as [dimension][position], so that lanes are positions,
then values as [position][dimension]. A score is one chain over dimensions and an output one chain
over positions.
"""

from __future__ import annotations

from collections.abc import Sequence

from backends.cpu.kernels.vector import CACHE_LINE, F32, ROW_LANES, Int, Pointer, Value, Variable
from backends.cpu.kernels.workspace import PAGES_AHEAD, Reach, Workspace
from scheduler.config import BLOCK_SIZE


class HalfPages:
    def __init__(self, head_dim: int) -> None:
        self._size, self._values_at = head_dim, 2 * BLOCK_SIZE * head_dim
        self.page_bytes = 2 * self._values_at

    def write_query(self, query: Value, target: Pointer) -> None:
        target.store(query)

    def write(self, key: Value, value: Value, page: Pointer, slot: Int) -> None:
        halves = key.to_half_bits()
        for dimension in range(self._size):
            (page + slot * 2 + 2 * BLOCK_SIZE * dimension).store(halves.lane(dimension))
        (page + self._values_at + slot * (2 * self._size)).store(value.to_half_bits())

    def score(
        self,
        queries: Sequence[Pointer],
        pages: Sequence[Pointer],
        following: Sequence[Pointer],
        with_values: Int,
    ) -> list[list[Value]]:
        e = pages[0].e
        sums = [[Variable(e.floats(0.0)) for _ in pages] for _ in queries]
        with e.loop(0, self._size, 2) as pair:
            at = pair * (2 * BLOCK_SIZE)
            for page, next_page in zip(pages, following, strict=True):
                e.prefetch(next_page + at)
                e.prefetch(page + with_values * self._values_at + at, near=False)
            for odd in range(2):
                keys = [(p + at + odd * CACHE_LINE // 2).load_halves(ROW_LANES) for p in pages]
                for query, row in zip(queries, sums, strict=True):
                    value = (query + pair * 4 + 4 * odd).load(F32).splat(ROW_LANES)
                    for key, total in zip(keys, row, strict=True):
                        total.add_product(key, value)
        return [[total.get() for total in row] for row in sums]

    def prepare_weights(self, weights: Pointer, reach: Reach) -> None:
        """They are mixed as they are."""

    def mix(
        self, space: Workspace, reach: Reach, starts: Sequence[Value], first: Int
    ) -> list[Value]:
        """Goes on with each query's sums, which are some dimensions from `first` on."""
        e, dimensions = first.e, starts[0].lanes
        spans = [
            range(at, min(at + ROW_LANES, dimensions)) for at in range(0, dimensions, ROW_LANES)
        ]
        part = [(first + span.start, len(span)) for span in spans]
        sums = [[Variable(start.pick(span)) for span in spans] for start in starts]
        with e.loop(reach.first, reach.end) as page:
            values, ahead = (reach.page(page + gap) + self._values_at for gap in (0, PAGES_AHEAD))
            with e.loop(0, BLOCK_SIZE) as slot:
                position = slot * (2 * self._size)
                for line in range(0, 2 * dimensions, CACHE_LINE):
                    e.prefetch(ahead + position + first * 2 + line)
                loaded = [(values + position + at * 2).load_halves(lanes) for at, lanes in part]
                for query, row in enumerate(sums):
                    weight = (space.scores(query, page) + slot * 4).load(F32)
                    for value, total in zip(loaded, row, strict=True):
                        total.add_product(value, weight)
        return [Value.joined([total.get() for total in row]) for row in sums]
