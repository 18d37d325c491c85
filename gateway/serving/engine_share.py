"""Keeps an engine's counts from being reported twice, where several models share it."""

from __future__ import annotations

from dataclasses import replace

from scheduler.stats import Stats


class EngineShare:
    """One model's hold on an engine. Of those that share one, the earliest reports its counts.

    A model and the one that replaces it in a reload hold the same share.
    """

    def __init__(self, lender: EngineShare | None = None) -> None:
        self._all: list[EngineShare] = lender._all if lender else []
        self._all.append(self)
        self._holders = 1
        # What the models before it have reported.
        self._reported = Stats()

    def held_again(self) -> EngineShare:
        self._holders += 1
        return self

    def part_of(self, stats: Stats) -> Stats:
        """Return what this model is to report of the engine's counts."""
        return stats.since(self._reported) if self._all[0] is self else Stats()

    def leave(self, stats: Stats) -> None:
        """Let go of the engine, which has these counts now."""
        self._holders -= 1
        if self._holders:
            return
        was_reporting = self._all[0] is self
        self._all.remove(self)
        if was_reporting and self._all:
            self._all[0]._reported = replace(stats)
