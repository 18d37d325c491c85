"""Promises a runner the next step's decodes, so that it works while a step is committed.

What turns up in the meantime, such as a new prompt, then needs a pass over the weights of its own.
So promises start once they would have saved as much as that costs since the last such step.
"""

from __future__ import annotations

from collections.abc import Iterable

from scheduler.cache import Cache
from scheduler.sequence import Sequence
from scheduler.step import Slice

# A step's own bookkeeping takes about as long as that of this many rows.
_ROWS_FOR_A_STEP = 32


class RunAhead:
    def __init__(self) -> None:
        self.promised: dict[Sequence, Slice] = {}
        # These would have drafted, had they not been promised.
        self.with_drafts: set[Sequence] = set()
        self._calm_rows = 0

    def promise(
        self, sequences: Iterable[Sequence], step: list[Slice], cache: Cache, after: int
    ) -> None:
        with_drafts, self.with_drafts, self.promised = self.with_drafts, set(), {}
        foreseeable = [
            (sequence, piece)
            for sequence, piece in zip(sequences, step, strict=True)
            if piece.sample_from == piece.end - 1
            and sequence.may_speculate
            and not (sequence.drafted or sequence.awaits or sequence in with_drafts)
        ]
        is_calm = len(foreseeable) == sum([piece.end - piece.start for piece in step])
        self._calm_rows = self._calm_rows * is_calm + len(foreseeable) + _ROWS_FOR_A_STEP
        for sequence, piece in foreseeable if self._calm_rows >= after else ():
            start, end = piece.end, piece.end + 1
            goes_on = end < sequence.prompt_length + sequence.max_tokens
            if goes_on and (states := cache.reserve_ahead(sequence, piece)) is not None:
                piece.ahead = self.promised[sequence] = Slice(
                    piece.tokens,
                    piece.prompt_length,
                    start,
                    end,
                    start,
                    end,
                    start,
                    piece.block_table,
                    piece.context,
                    piece.window_table,
                    states,
                )
