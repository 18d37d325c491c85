"""The end of a model that generates."""

from __future__ import annotations

from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import Rows
from backends.cpu.sampler import Sampler
from backends.cpu.team import Team
from backends.models.decoder import Decoder
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.jobs import by_slice, jobs_of
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice, Token


class SamplingHead:
    """Records the LM head and the sampler, and runs the program. Logits come a chunk at a time."""

    def __init__(
        self,
        decoder: Decoder,
        recorder: Recorder,
        evaluation: DecoderEvaluation[Rows],
        hidden: Rows,
        rows: int,
    ) -> None:
        self._sampler = Sampler(recorder.program, recorder.isa, rows, decoder.vocabulary)
        self.scratch_bytes = self._sampler.scratch_bytes
        self._head_start = len(recorder.program.instructions)
        logits = evaluation.head(self._sampler.record_selection(hidden))
        self._sampler.record_sampling(recorder.writable(decoder.result, logits))
        self._end = len(recorder.program.instructions)

    def run(self, team: Team, step: list[Slice], start: int) -> list[list[Token]]:
        """Run the program from instruction `start`, and then the head for each further chunk."""
        tokens: list[Token] = []
        for chunk in self._sampler.chunks(jobs_of(step)):
            self._sampler.load(chunk)
            team.run(self._head_start if tokens else start, self._end)
            tokens += [self._sampler.result(index, job) for index, job in enumerate(chunk)]
        return by_slice(step, tokens)

    def release(self, context: SequenceContext) -> None:
        self._sampler.release(context)
