"""Promises a runner the next step's decodes, so that it works while this step is committed.

Whatever turns up in the meantime, such as a new prompt, then needs a pass over the weights of its
own. So promises start only once they would have saved that much time since the last newcomer.
"""

from __future__ import annotations

from collections.abc import Mapping

from scheduler.cache.coordinator import Cache
from scheduler.sequence import Sequence
from scheduler.step import Slice

# A step's own bookkeeping takes about as long as that of this many rows.
_ROWS_FOR_A_STEP = 32


class RunAhead:
    def __init__(self) -> None:
        # The slices of the next step on which the runner may have started.
        self.promised: dict[Sequence, Slice] = {}
        # Sequences that had a draft but were promised. They are not promised again at once.
        self.wanting_drafts: set[Sequence] = set()
        # The bookkeeping, in rows, since the last step that had anything but plain decodes.
        self._steady_rows = 0

    def promise(self, step: Mapping[Sequence, Slice], cache: Cache, after_rows: int) -> None:
        """Set `ahead` on those slices of a step whose next slice is known already."""
        predictable = [sequence for sequence in step if self._is_predictable(sequence, step)]
        self.wanting_drafts = set()
        self.promised = {}

        rows = sum([slice_.end - slice_.start for slice_ in step.values()])
        if len(predictable) < rows:
            self._steady_rows = 0
        self._steady_rows += len(predictable) + _ROWS_FOR_A_STEP
        if self._steady_rows < after_rows:
            return

        for sequence in predictable:
            current = step[sequence]
            current.ahead = _next_slice(sequence, current, cache)
            if current.ahead:
                self.promised[sequence] = current.ahead

    def _is_predictable(self, sequence: Sequence, step: Mapping[Sequence, Slice]) -> bool:
        """Tell whether this step samples one token, and the next step needs nothing else."""
        current = step[sequence]
        if current.sample_from != current.end - 1 or sequence.guide or not sequence.may_run_ahead:
            return False
        return not (sequence.drafted or sequence.awaits or sequence in self.wanting_drafts)


def _next_slice(sequence: Sequence, current: Slice, cache: Cache) -> Slice | None:
    """Reserve the decode after `current`, unless the reply ends first or the cache is full."""
    start = current.end
    end = start + 1
    if end >= sequence.prompt_length + sequence.max_tokens:
        return None
    states = cache.reserve_ahead(sequence, current)
    if states is None:
        return None
    return Slice(
        tokens=current.tokens,
        prompt_length=current.prompt_length,
        start=start,
        end=end,
        logits_from=start,
        logits_end=end,
        sample_from=start,
        block_tables=current.block_tables,
        context=current.context,
        states=states,
    )
