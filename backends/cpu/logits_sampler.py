"""The sampling kernel on its own, for logits that something else has computed."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.isa import Isa
from backends.cpu.program import Buffer, Program
from backends.cpu.rows import Rows
from backends.cpu.sampler import Sampler
from backends.cpu.team import Team
from backends.cpu.weights import row_stride
from backends.runtime.jobs import SamplingJob
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Token


class LogitsSampler:
    """Samples for the transformers runner, so that it draws tokens as our own runner does."""

    def __init__(self, isa: Isa, chunk_size: int, vocabulary: int) -> None:
        self._arena = Arena()
        self._vocabulary = vocabulary
        program = Program(self._arena)
        self._sampler = sampler = Sampler(program, isa, chunk_size, vocabulary)
        logits = self._arena.zeros(chunk_size * row_stride(vocabulary) // 4, np.float32)
        self._logits = logits.reshape(chunk_size, -1)
        sampler.record_sampling(Rows(Buffer(address(logits)), vocabulary, sampler.rowset))
        self._team = Team(program, isa, 1, sampler.scratch_bytes)

    def sample(
        self, jobs: list[SamplingJob], logits_of: Callable[[slice], NDArray[np.float32]]
    ) -> list[Token]:
        """Return a token for each job. `logits_of` gives the logits of a range of the jobs."""
        tokens: list[Token] = []
        for chunk in self._sampler.chunks(jobs):
            rows = slice(len(tokens), len(tokens) + len(chunk))
            self._logits[: len(chunk), : self._vocabulary] = logits_of(rows)
            self._sampler.load(chunk)
            self._team.run(0, 1)
            tokens += [self._sampler.result(index, job) for index, job in enumerate(chunk)]
        return tokens

    def release(self, context: SequenceContext) -> None:
        self._sampler.release(context)

    def close(self) -> None:
        self._team.close()
        self._arena.close()
