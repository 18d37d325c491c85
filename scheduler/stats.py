"""Counts that the engine thread writes and any thread may read without a lock."""

from dataclasses import dataclass, fields, replace
from typing import Self


@dataclass(slots=True)
class Stats:
    running: int = 0
    waiting: int = 0
    blocks: int = 0
    blocks_in_use: int = 0
    window_blocks: int = 0
    window_blocks_in_use: int = 0
    states: int = 0
    states_in_use: int = 0
    snapshots: int = 0
    # From here on they are totals.
    steps: int = 0
    failed_steps: int = 0
    computed_tokens: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    disk_restored_tokens: int = 0
    disk_written_bytes: int = 0
    disk_errors: int = 0

    def after(self, earlier: Self) -> Self:
        """Return these counts with the totals of an earlier engine added."""
        return self._with_totals_of(earlier, 1)

    def since(self, earlier: Self) -> Self:
        """Return these counts with the totals of an earlier moment taken off."""
        return self._with_totals_of(earlier, -1)

    def _with_totals_of(self, other: Self, sign: int) -> Self:
        names = [field.name for field in fields(self)]
        totals = names[names.index("steps") :]
        sums = {name: getattr(self, name) + sign * getattr(other, name) for name in totals}
        return replace(self, **sums)

    @property
    def cache_usage(self) -> float:
        """The fraction in use of the fullest cache group."""
        return max(
            self.blocks_in_use / max(self.blocks, 1),
            self.window_blocks_in_use / max(self.window_blocks, 1),
            self.states_in_use / max(self.states, 1),
        )
