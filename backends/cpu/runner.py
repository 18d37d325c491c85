"""Runs the scheduler's steps on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from backends.cpu.arena import Arena
from backends.cpu.batch import Batch
from backends.cpu.kernels import attention, sampling
from backends.cpu.kernels.isa import Isa
from backends.cpu.kv_cache import KvCache
from backends.cpu.ops import CpuOps
from backends.cpu.program import Program
from backends.cpu.sampler import Job, Sampler
from backends.cpu.team import Team
from backends.cpu.weights import WeightLoader, row_stride
from backends.models.config import DecoderConfig
from backends.models.decoder import Decoder
from backends.runtime.group import ALONE, Group
from backends.weights.tensors import Checkpoint
from scheduler.step import Slice, Token


class CpuRunner:
    def __init__(
        self,
        config: DecoderConfig,
        checkpoint: Checkpoint,
        *,
        isa: Isa,
        activation_bits: int,
        threads: int,
        blocks: int,
        context_length: int,
        max_rows: int,
        logits_chunk_size: int,
        group: Group = ALONE,
    ) -> None:
        self._weights = Arena()
        with ThreadPoolExecutor(threads) as pool:
            loader = WeightLoader(isa, activation_bits, self._weights, pool)
            decoder = Decoder(config, checkpoint, loader)
        program = Program(Arena())
        self._batch = Batch(program, isa, max_rows)
        self._sampler = Sampler(program, isa, min(logits_chunk_size, max_rows), config.vocabulary)
        cache = KvCache(config, blocks)
        arguments = program, isa, config, self._batch, cache, context_length
        self._run_shared_layers: Callable[[Team, int], int] | None = None
        if group.size == 1:
            self._ops = CpuOps(*arguments)
        else:
            from backends.cpu.sharded_ops import ShardedCpuOps

            self._ops = sharded = ShardedCpuOps(group, *arguments)
            self._run_shared_layers = sharded.run_layers
        hidden = decoder.hidden_states(self._ops)
        self._head_start = len(program.instructions)
        logits = decoder.logits(self._ops, self._sampler.record_selection(hidden))
        self._sampler.record_sampling(logits)
        self._end = len(program.instructions)
        scratch_bytes = max(
            attention.scratch_bytes(isa, context_length),
            sampling.SCRATCH_ROWS * row_stride(config.vocabulary),
            2 * row_stride(config.experts.count if config.experts else 0),
        )
        self._team = Team(program, isa, threads, scratch_bytes)

    def execute(self, step: list[Slice]) -> list[list[Token]]:
        self._batch.load(step)
        jobs: list[Job] = []
        row = 0
        for piece in step:
            positions = range(piece.logits_from, piece.logits_end)
            jobs += [(row + position - piece.start, piece, position) for position in positions]
            row += piece.end - piece.start
        start = self._run_shared_layers(self._team, row) if self._run_shared_layers else 0
        tokens = iter(self._run(jobs, start))
        return [[next(tokens) for _ in range(s.logits_from, s.logits_end)] for s in step]

    def _run(self, jobs: list[Job], start: int) -> list[Token]:
        """The first pass finishes the model; further ones run the head, to bound its memory."""
        tokens: list[Token] = []
        for chunk in self._sampler.chunks(jobs):
            self._sampler.load(chunk)
            self._team.run(self._head_start if tokens else start, self._end)
            tokens += [self._sampler.result(index, job) for index, job in enumerate(chunk)]
        return tokens

    def close(self) -> None:
        self._team.close()
