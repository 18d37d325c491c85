"""Runs a model that gives one vector for each prompt."""

from __future__ import annotations

import numpy as np

from backends.cpu.arena import address
from backends.cpu.kernels import pooling
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import CountedRows, Rows
from backends.cpu.team import Team
from backends.models.decoder import Decoder
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.pooling import pooled_rows
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, Token


class PoolingHead(CountedRows):
    """A prompt's result goes into its context, in the step that has its last token."""

    scratch_bytes = 0

    def __init__(
        self,
        decoder: Decoder,
        recorder: Recorder,
        evaluation: DecoderEvaluation[Rows],
        prompts: int,
    ) -> None:
        super().__init__(program := recorder.program, prompts)
        self._pooling, self._ranges = (
            decoder.selection.pooling,
            program.arena.zeros(2 * prompts, np.int64),
        )
        hidden = evaluation.hidden_states()
        self.record_grouping(program, recorder.isa)
        pooled = recorder.new(hidden.width, self.rowset)
        arguments = pooling.AverageArguments(
            self.rowset.address,
            address(self._ranges),
            hidden.address,
            pooled.address,
            pooled.stride,
        )
        recorder.row_by_row(pooling.average, Variant(recorder.isa), arguments, [hidden], pooled)
        self._results = evaluation.head(pooled).as_array()
        self._end = len(program.instructions)

    def run(self, team: Team, step: list[Slice], start: int) -> list[list[Token]]:
        finished = pooled_rows(step, self._pooling or "")
        self._ranges[: 2 * len(finished)] = [row for _, rows in finished for row in rows]
        self.resize(len(finished))
        team.run(start, self._end)
        for (context, _), result in zip(finished, self._results, strict=False):
            context.pooled = result.copy()
        return [[] for _ in step]

    def release(self, context: SequenceContext) -> None:
        """It keeps nothing for a sequence."""
