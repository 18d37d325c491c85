"""The end of a model that gives one vector for each prompt."""

from __future__ import annotations

import numpy as np

from backends.cpu.arena import address
from backends.cpu.kernels import pooling
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.memory import to_bytes
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import CountedRows, Rows
from backends.cpu.team import Team
from backends.models.ops import PoolingMode
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.pooling import pooled_results, pooled_rows
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, SliceResult


class PoolingHead:
    """Records what follows the layers, and runs the program, which gives the prompts' vectors."""

    scratch_bytes = 0

    def __init__(
        self,
        modes: tuple[PoolingMode, ...],
        recorder: Recorder,
        evaluation: DecoderEvaluation[Rows],
        hidden: Rows,
        max_vectors: int,
    ) -> None:
        program = recorder.program
        self._modes = modes
        self._prompts = CountedRows(program, max_vectors)
        self._records = program.arena.zeros(len(modes) * max_vectors * pooling.POOLED_BYTES)

        self._prompts.record_grouping(program, recorder.isa)
        pooled = recorder.new(len(modes) * hidden.width, self._prompts.rowset, fills_padding=False)
        arguments = pooling.PoolArguments(
            rowset=pooled.rowset.address,
            records=address(self._records),
            vectors=len(modes),
            source=hidden.address,
            source_stride=hidden.stride,
            width=hidden.width,
            output=pooled.address,
            stride=pooled.stride,
        )
        recorder.row_by_row(pooling.pool, Variant(recorder.isa), arguments, [hidden], pooled)
        self._vectors = evaluation.head(pooled).as_array()
        self._end = len(program.instructions)

    def run(self, team: Team, step: list[Slice], start: int) -> list[SliceResult]:
        """Run the program from instruction `start` to its end."""
        pooled = pooled_rows(step, self._modes)
        records = b"".join(map(to_bytes, pooled))
        self._records[: len(records)] = np.frombuffer(records, np.uint8)
        self._prompts.resize(len(pooled) // len(self._modes))
        team.run(start, self._end)
        return pooled_results(step, self._modes, self._vectors)

    def release(self, context: SequenceContext) -> None:
        """Do nothing: it keeps nothing for a sequence."""
