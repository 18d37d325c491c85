"""Runs the scheduler's steps on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from backends.cpu.arena import Arena
from backends.cpu.batch import Batch
from backends.cpu.kernels.isa import Isa
from backends.cpu.kv_cache import KvCache
from backends.cpu.ops import decoder_handlers
from backends.cpu.ops.recorder import DecoderRecorder
from backends.cpu.packed_weights import PackedWeights
from backends.cpu.pooling import PoolingHead
from backends.cpu.precision import Precision
from backends.cpu.program import Program
from backends.cpu.sampling_head import SamplingHead
from backends.cpu.team import Team
from backends.cpu.weights import WeightLoader
from backends.models.decoder import Decoder
from backends.runtime.evaluation import DecoderEvaluation
from backends.runtime.fusion import fuse
from backends.runtime.group import ALONE, Group
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import untouched_bytes
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sizing import Sizes
from scheduler.step import Slice, SliceResult

if TYPE_CHECKING:
    from backends.cpu.reductions import Reductions


class CpuRunner:
    """Records a decoder's program once, and replays it for each step."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        isa: Isa,
        precision: Precision,
        threads: int,
        sizes: Sizes,
        logits_chunk_size: int,
        group: Group = ALONE,
        kept: PackedWeights | None = None,
    ) -> None:
        """`kept` are this decoder's weights at this `isa` and `precision`, held by the caller."""
        weight_bytes = precision.weight_bytes(decoder)
        decoder = fuse(decoder, group)
        config = sizes.scheduler
        max_rows = config.max_num_batched_tokens

        buffer_arena = Arena()
        cache_arena = Arena()
        self._arenas = (buffer_arena, cache_arena)
        # Beside kept matrices, only a few small vectors are loaded.
        weight_arena = buffer_arena if kept else Arena()
        program = Program(buffer_arena)
        cache = KvCache(decoder, config, precision.cache_bits, cache_arena)
        self.regions = cache.regions
        self._batch = Batch(program, isa, max_rows, threads, cache.layout.table_count)

        # Making the head walks the decoder's ops, which records them and loads their weights.
        self._head: PoolingHead | SamplingHead
        with ThreadPoolExecutor(threads) as pool:
            loader = WeightLoader(isa, precision, weight_arena, pool, kept.matrices if kept else {})
            recorder = DecoderRecorder(
                decoder, program, isa, loader, self._batch, cache, sizes.context_length
            )
            evaluation = DecoderEvaluation(decoder, decoder_handlers(recorder))
            pooling = decoder.selection.pooling
            if pooling:
                self._head = PoolingHead(pooling, recorder, evaluation, config.max_num_seqs)
            else:
                chunk_size = min(logits_chunk_size, max_rows)
                self._head = SamplingHead(decoder, recorder, evaluation, chunk_size)

        self._reductions: Reductions | None = None
        if recorder.reductions:
            # It imports torch, which a single process does without.
            from backends.cpu import reductions

            self._reductions = reductions.Reductions(group, recorder.reductions)
        scratch_bytes = max(recorder.scratch_bytes, self._head.scratch_bytes)
        self._team = Team(program, isa, threads, scratch_bytes)
        if kept:
            kept.hold()
        self.weights = kept or PackedWeights(weight_arena, loader.matrices, weight_bytes)
        self._is_closed = False

    def execute(self, step: list[Slice]) -> Sequence[SliceResult]:
        rows = self._batch.load(step)
        start = self._reductions.run(self._team, rows) if self._reductions else 0
        # The head runs the rest of the recorded program: all layers, and then its own part.
        return self._head.run(self._team, step, start)

    def release(self, context: SequenceContext) -> None:
        self._batch.release(context)
        self._head.release(context)

    def untouched_bytes(self) -> int:
        return sum(untouched_bytes(region.memory) for region in self.regions.values())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        LEDGER.release(self)
        self._team.close()
        self.weights.close()
        for arena in self._arenas:
            arena.close()
