"""Runs of a prompt whose tokens see each other, as those of a picture do in Gemma.

A token's keys then depend on the rest of its run. So a slice never starts or ends inside one.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable


class WholeRuns:
    """The ranges of one prompt's positions that must each be computed in one step."""

    def __init__(self, runs: Iterable[range] = ()) -> None:
        """The runs are in order, and do not overlap."""
        self._runs = tuple(runs)
        self._stops = [run.stop for run in self._runs]

    def around(self, position: int) -> range:
        """Return the run that a position is in. Any other position is a run of its own."""
        index = bisect_right(self._stops, position)
        if index < len(self._runs) and position in self._runs[index]:
            return self._runs[index]
        return range(position, position + 1)

    def cuts(self, position: int) -> bool:
        """Tell whether a slice that starts or ends at this position would cut a run."""
        return self.around(position).start != position

    def fit(self, start: int, count: int) -> int:
        """Return the most of `count` positions from `start` on that cut no run. It may be 0."""
        return self.around(start + count).start - start

    def block_edge(self, position: int, block_size: int) -> int:
        """Go back from a block's edge to the nearest one that cuts no run."""
        while self.cuts(position):
            position -= block_size
        return position


NO_RUNS = WholeRuns()
