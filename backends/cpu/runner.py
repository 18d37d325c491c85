"""Runs the scheduler's steps on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from backends.cpu.arena import Arena
from backends.cpu.cross_cache import CpuCrossCache
from backends.cpu.decoder_program import DecoderProgram, ProgramSetup
from backends.cpu.drafter import CpuDrafter
from backends.cpu.kernels.isa import Isa
from backends.cpu.kv_cache import KvCache
from backends.cpu.packed_weights import PackedWeights
from backends.cpu.position_tables import PositionTables
from backends.cpu.precision import DRAFT_PRECISION, Precision
from backends.cpu.weights import WeightLoader
from backends.models.decoder import Decoder
from backends.models.ops import CrossAttention, Stateful
from backends.runtime.draft_graph import DraftGraph, DraftKind
from backends.runtime.fusion import fuse
from backends.runtime.group import ALONE, Group
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import untouched_bytes
from backends.runtime.sequence_context import SequenceContext
from backends.runtime.sizing import Sizes
from scheduler.step import Slice, SliceResult


def cached_layers(decoder: Decoder, draft: DraftGraph | None) -> list[Stateful]:
    """Return the layers that have a part of the cache."""
    layers = decoder.ops_of_type(Stateful)
    if draft and draft.kind is not DraftKind.COPY:
        layers += draft.decoder.ops_of_type(Stateful)
    return layers


class CpuRunner:
    """Owns a decoder's program and its memory, and any `drafter`."""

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
        draft: DraftGraph | None = None,
        cross_slots: int = 0,
    ) -> None:
        """`kept` are this decoder's weights at this `isa` and `precision`, held by the caller."""
        decoder = fuse(decoder, group)
        draft = draft and replace(draft, decoder=fuse(draft.decoder, group))
        buffers = Arena()
        cache_arena = Arena()
        self._arenas = (buffers, cache_arena)
        # Beside kept matrices, only a few small vectors are loaded.
        weight_arena = buffers if kept else Arena()
        layers = cached_layers(decoder, draft)
        cache = KvCache(layers, sizes.scheduler, precision.cache_bits, cache_arena)
        self.regions = cache.regions
        if draft and draft.kind is DraftKind.COPY:
            cache.share(layers, draft.decoder.ops_of_type(Stateful))
        self.cross_cache: CpuCrossCache | None = None
        if crossing := decoder.ops_of_type(CrossAttention):
            bits = precision.cache_bits
            self.cross_cache = CpuCrossCache(crossing, cross_slots, isa, bits, cache_arena)
        tables = PositionTables(buffers, sizes.context_length)
        setup = ProgramSetup(
            isa,
            threads,
            group,
            sizes.scheduler,
            logits_chunk_size,
            buffers,
            cache,
            tables,
            self.cross_cache,
        )

        self.drafter: CpuDrafter | None = None
        with ThreadPoolExecutor(threads) as pool, ExitStack() as on_failure:
            loader = WeightLoader(isa, precision, weight_arena, pool, kept.matrices if kept else {})
            self._program = DecoderProgram(decoder, loader, setup)
            on_failure.callback(self._program.close)
            if draft:
                shared = loader.matrices if draft.kind is DraftKind.HEAD else {}
                draft_loader = WeightLoader(isa, DRAFT_PRECISION, buffers, pool, shared)
                program = DecoderProgram(draft.decoder, draft_loader, setup)
                self.drafter = CpuDrafter(draft.kind, program, self._program)
            on_failure.pop_all()

        if kept:
            kept.hold()
        weight_bytes = precision.weight_bytes(decoder.tensors)
        self.weights = kept or PackedWeights(weight_arena, loader.matrices, weight_bytes)
        self._is_closed = False
        # A step without logits only fills the cache, unless something else reads its hidden states.
        has_head = draft is not None and draft.kind is DraftKind.HEAD
        is_read = has_head or decoder.selection.pooling or self.cross_cache
        self._may_stop_early = not (is_read or group.size > 1)

    def execute(self, step: list[Slice]) -> Sequence[SliceResult]:
        results: Sequence[SliceResult]
        if self._may_stop_early and all(each.logits_from == each.logits_end for each in step):
            self._program.fill_cache(step)
            results = [[] for _ in step]
        else:
            results = self._program.run(step)
        if self.drafter:
            self.drafter.follow(step)
        return results

    def release(self, context: SequenceContext) -> None:
        self._program.release(context)
        if self.drafter:
            self.drafter.release(context)

    def untouched_bytes(self) -> int:
        memories = [region.memory for region in self.regions.values()]
        if self.cross_cache:
            memories.append(self.cross_cache.memory.data)
        return sum(map(untouched_bytes, memories))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        LEDGER.release(self)
        self._program.close()
        if self.drafter:
            self.drafter.close()
        self.weights.close()
        for arena in self._arenas:
            arena.close()
