"""Describes rows of logits to the sampling kernel, and reads its results back."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

import numpy as np

from backends.cpu.arena import address
from backends.cpu.kernels import sampling
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.memory import to_bytes
from backends.cpu.program import Buffer, Cost, Program
from backends.cpu.rows import CountedRows, Rows
from backends.cpu.weights import row_stride
from backends.runtime.dry import NO_BIASES
from backends.runtime.jobs import SamplingJob
from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Token


class _KernelSettings:
    """A context as the kernel reads it. It owns the arrays that its record points to."""

    def __init__(self, context: SequenceContext, prompt_length: int, vocabulary: int) -> None:
        params = context.params
        biases = context.biases
        self._arrays: list[array[int] | array[float]] = []
        record = sampling.Settings(
            key=context.key,
            inverse_temperature=context.inverse_temperature,
            top_k=context.top_k(vocabulary),
            top_p=context.top_p,
            min_p=params.min_p or 0.0,
            filters_early=int(context.filters_early),
            top_n_sigma=params.top_n_sigma or 0.0,
            typical_p=context.typical_p,
            xtc_probability=params.xtc_probability or 0.0,
            xtc_threshold=context.xtc_threshold,
            penalises=int(params.penalises),
            penalty_window=params.penalty_window or 0,
            repetition_penalty=params.repetition,
            frequency_penalty=params.frequency_penalty or 0.0,
            presence_penalty=params.presence_penalty or 0.0,
            prompt_length=prompt_length,
            bias_ids=self._keep(array("i", biases)),
            bias_values=self._keep(array("f", biases.values())),
            bias_count=len(biases),
            stop_ids=self._keep(array("i", context.stop_ids)),
            stop_count=len(context.stop_ids),
            stops_banned_below=prompt_length + params.min_tokens,
            probe_ids=self._keep(array("i", context.probe_ids)),
            probe_count=len(context.probe_ids),
            first_timestamp=context.first_timestamp,
            processes_logprobs=int(context.processes_logprobs),
        )
        self.address = self._keep(array("q", to_bytes(record)))

    def _keep(self, values: array[int] | array[float]) -> int:
        self._arrays.append(values)
        return values.buffer_info()[0]


class Sampler(CountedRows):
    """Samples up to `capacity` rows at a time: `load` the jobs, run the program, read `result`."""

    def __init__(self, program: Program, isa: Isa, capacity: int, vocabulary: int) -> None:
        super().__init__(program, capacity)
        self._program = program
        self._variant = Variant(isa)
        self._vocabulary = vocabulary
        self._source_rows = program.arena.zeros(capacity, np.int64)
        self._draws = program.arena.zeros(capacity * len(sampling.Draw._fields), np.int64)
        results = program.arena.zeros(capacity * sampling.RESULT_FIELDS, np.int32)
        self._integers = results.reshape(capacity, -1)
        self._floats = self._integers.view(np.float32)
        self._probes: dict[int, array[float]] = {}
        # Masks and biases of single tokens, of which the kernel has only the addresses.
        self._in_use: list[object] = []
        self._settings: dict[SequenceContext, _KernelSettings] = {}
        self.scratch_bytes = sampling.SCRATCH_ROWS * row_stride(vocabulary)

    def record_selection(self, hidden: Rows) -> Rows:
        """Return the rows of `hidden` that the loaded jobs are for."""
        self.record_grouping(self._program, self._variant.isa)
        return Rows(hidden.buffer, hidden.width, self.rowset, Buffer(address(self._source_rows)))

    def record_sampling(self, logits: Rows) -> None:
        arguments = sampling.SampleArguments(
            rowset=self.rowset.address,
            draws=address(self._draws),
            logits=logits.address,
            stride=logits.stride,
            vocabulary=self._vocabulary,
            results=address(self._integers),
        )
        self._program.call(
            sampling.sample,
            self._variant,
            arguments,
            self.rowset.units,
            Cost(self._vocabulary),
            writes=[logits.buffer],
        )

    def chunks(self, jobs: list[SamplingJob]) -> Iterator[list[SamplingJob]]:
        """Cut jobs into chunks that fit. There is at least one, so a step without logits runs."""
        size = self.rowset.capacity
        return (jobs[first : first + size] for first in range(0, max(len(jobs), 1), size))

    def load(self, jobs: list[SamplingJob]) -> None:
        self.resize(len(jobs))
        self._probes.clear()
        self._in_use.clear()
        fields: list[int] = []
        for index, job in enumerate(jobs):
            self._source_rows[index] = job.row
            fields += self._draw(index, job)
        self._draws[: len(fields)] = fields

    def release(self, context: SequenceContext) -> None:
        self._settings.pop(context, None)

    def _draw(self, index: int, job: SamplingJob) -> sampling.Draw:
        _, slice_, position = job
        context: SequenceContext = slice_.context
        settings = self._settings.get(context)
        if settings is None:
            settings = _KernelSettings(context, slice_.prompt_length, self._vocabulary)
            self._settings[context] = settings
        sampled = job.sampled
        top = job.top
        allowed = None
        if sampled and context.allowed_tokens:
            allowed = context.allowed_tokens(position - slice_.sample_from)
        dry = NO_BIASES
        if sampled and context.dry:
            dry = context.dry.biases(slice_.tokens, position + 1)
        self._in_use += allowed, dry
        probe_output = 0
        if context.probe_ids:
            self._probes[index] = array("f", bytes(4 * len(context.probe_ids)))
            probe_output = self._probes[index].buffer_info()[0]
        return sampling.Draw(
            settings=settings.address,
            history=slice_.tokens.buffer_info()[0],
            length=position + 1,
            known_token=sampling.NO_TOKEN if sampled else slice_.tokens[position + 1],
            top_logprobs=-1 if top is None else top,
            allowed_bits=0 if allowed is None else address(allowed),
            probe_output=probe_output,
            dry_ids=address(dry.tokens) if context.dry else 0,
            dry_values=address(dry.values) if context.dry else 0,
            dry_count=len(dry.tokens),
        )

    def result(self, index: int, job: SamplingJob) -> Token:
        token = self._integers.item(index, sampling.TOKEN)
        top = job.top
        if top is None:
            return Token(token)
        ids = self._integers[index, sampling.TOP_IDS : sampling.TOP_IDS + top].tolist()
        logprobs = self._floats[index, sampling.TOP_LOGPROBS : sampling.TOP_LOGPROBS + top].tolist()
        return Token(
            token,
            self._floats.item(index, sampling.LOGPROB),
            self._integers.item(index, sampling.RANK),
            tuple(zip(ids, logprobs, strict=True)),
            tuple(zip(job.slice_.context.probe_ids, self._probes.get(index, ()), strict=True)),
        )
