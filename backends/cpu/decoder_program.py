"""Records a decoder's program once, and replays it for each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from backends.cpu.arena import Arena
from backends.cpu.batch import Batch
from backends.cpu.cross_cache import CpuCrossCache, CrossBatch
from backends.cpu.kernels.isa import Isa
from backends.cpu.kv_cache import KvCache
from backends.cpu.ops import decoder_handlers
from backends.cpu.ops.recorder import DecoderRecorder
from backends.cpu.pooling import PoolingHead
from backends.cpu.position_tables import PositionTables
from backends.cpu.program import Program
from backends.cpu.sampling_head import SamplingHead
from backends.cpu.team import Team
from backends.cpu.weights import WeightLoader
from backends.models.decoder import Decoder
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.group import Group
from backends.runtime.sequence_context import SequenceContext
from scheduler.config import SchedulerConfig
from scheduler.step import Slice, SliceResult

if TYPE_CHECKING:
    from backends.cpu.reductions import Reductions


@dataclass(frozen=True)
class ProgramSetup:
    """What the programs of one runner share."""

    isa: Isa
    threads: int
    group: Group
    config: SchedulerConfig
    logits_chunk_size: int
    buffers: Arena
    cache: KvCache
    tables: PositionTables
    cross_cache: CpuCrossCache | None = None


class DecoderProgram:
    """A fused decoder's kernel calls, with the threads that run them."""

    def __init__(self, decoder: Decoder, loader: WeightLoader, setup: ProgramSetup) -> None:
        max_rows = setup.config.max_num_batched_tokens
        program = Program(setup.buffers)
        table_count = setup.cache.layout.table_count
        self._batch = Batch(program, setup.isa, max_rows, setup.threads, table_count)
        self._tables = setup.tables
        self._cross_batch: CrossBatch | None = None
        if setup.cross_cache:
            self._cross_batch = CrossBatch(setup.cross_cache, setup.buffers, max_rows)
        recorder = DecoderRecorder(
            decoder,
            program,
            setup.isa,
            loader,
            self._batch,
            setup.cache,
            setup.tables,
            self._cross_batch,
        )

        # Walking the decoder's ops records them, and loads their weights.
        evaluation = DecoderEvaluation(decoder, decoder_handlers(recorder))
        # Held to the end, so that the head, which may run again, reuses none of its memory.
        hidden = evaluation.hidden_states()
        self._head: PoolingHead | SamplingHead
        if pooling := decoder.selection.pooling:
            max_vectors = max_rows if "each" in pooling else setup.config.max_num_seqs
            self._head = PoolingHead(pooling, recorder, evaluation, hidden, max_vectors)
        else:
            chunk_size = min(setup.logits_chunk_size, max_rows)
            self._head = SamplingHead(decoder, recorder, evaluation, hidden, chunk_size)
        loader.wait()
        # Both have a row for each token of a step.
        self.inputs = {name: rows.as_array() for name, rows in recorder.inputs.items()}
        self.hidden = hidden.as_array()
        self._ngrams = recorder.ngrams
        self._adapters = recorder.adapters
        self._cache_writes_end = recorder.cache_writes_end

        self._reductions: Reductions | None = None
        if recorder.reductions:
            # It imports torch, which a single process does without.
            from backends.cpu import reductions

            self._reductions = reductions.Reductions(setup.group, recorder.reductions)
        scratch_bytes = max(recorder.scratch_bytes, self._head.scratch_bytes)
        self._team = Team(program, setup.isa, setup.threads, scratch_bytes)

    def run(self, step: list[Slice]) -> Sequence[SliceResult]:
        rows = self._load(step)
        start = self._reductions.run(self._team, rows) if self._reductions else 0
        # The head runs the rest of the recorded program: all layers, and then its own part.
        results = self._head.run(self._team, step, start)
        if self._cross_batch:
            self._cross_batch.copy_queries(step)
        return results

    def fill_cache(self, step: list[Slice]) -> None:
        """Run a step only as far as its last write to the cache."""
        self._load(step)
        self._team.run(0, self._cache_writes_end)

    def release(self, context: SequenceContext) -> None:
        self._batch.release(context)
        self._head.release(context)

    def close(self) -> None:
        self._team.close()

    def _load(self, step: list[Slice]) -> int:
        self._tables.fill_for(step)
        count = self._batch.load(step)
        self._adapters.load(step)
        if self._cross_batch:
            self._cross_batch.load(step)
        for table, rows in self._ngrams:
            rows[:count] = table.embed(step)
        return count
