"""The end of a model that gives one vector for each prompt."""

from __future__ import annotations

import numpy as np

from backends.cpu.arena import address
from backends.cpu.kernels import pooling
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import CountedRows, Rows
from backends.cpu.team import Team
from backends.models.ops import PoolingMode
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.pooling import pooled_results, pooled_rows
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, SliceResult


class PoolingHead:
    """Records what follows the layers, and runs the program. Each prompt gives one vector."""

    scratch_bytes = 0

    def __init__(
        self,
        mode: PoolingMode,
        recorder: Recorder,
        evaluation: DecoderEvaluation[Rows],
        hidden: Rows,
        max_prompts: int,
    ) -> None:
        program = recorder.program
        self._mode = mode
        self._prompts = CountedRows(program, max_prompts)
        self._ranges = program.arena.zeros(2 * max_prompts, np.int64)

        self._prompts.record_grouping(program, recorder.isa)
        pooled = recorder.new(hidden.width, self._prompts.rowset)
        arguments = pooling.AverageArguments(
            rowset=pooled.rowset.address,
            ranges=address(self._ranges),
            source=hidden.address,
            output=pooled.address,
            stride=pooled.stride,
        )
        recorder.row_by_row(pooling.average, Variant(recorder.isa), arguments, [hidden], pooled)
        self._vectors = evaluation.head(pooled).as_array()
        self._end = len(program.instructions)

    def run(self, team: Team, step: list[Slice], start: int) -> list[SliceResult]:
        """Run the program from instruction `start` to its end."""
        ranges = pooled_rows(step, self._mode)
        self._ranges[: 2 * len(ranges)] = np.ravel(ranges)
        self._prompts.resize(len(ranges))
        team.run(start, self._end)
        return pooled_results(step, self._vectors)

    def release(self, context: SequenceContext) -> None:
        """Do nothing: it keeps nothing for a sequence."""
