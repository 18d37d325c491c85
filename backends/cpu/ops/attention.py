"""Attention: write the step's keys and values to the cache, then attend from it."""

from __future__ import annotations

import math
from dataclasses import replace

from backends.cpu.kernels import attention, rope
from backends.cpu.kernels.bundles import MERGE, SUMMARISE
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.workspace import CHUNK_POSITIONS, workspace_of
from backends.cpu.ops.indexer import attend_to_picks
from backends.cpu.ops.recorder import VALUES_PER_NS, DecoderRecorder
from backends.cpu.program import Cost
from backends.cpu.rows import Rows
from backends.models import ops
from backends.weights.tensors import StoredTensor
from scheduler.arithmetic import ceil_div


def attend(
    recorder: DecoderRecorder,
    op: ops.Attention,
    queries: Rows,
    keys: Rows,
    values: Rows | None = None,
    picks: Rows | None = None,
) -> Rows:
    queries = recorder.writable(op.queries, queries)
    keys = recorder.writable(op.keys, keys)
    # Latent attention writes no values.
    values = values or keys
    query_norm = op.norms.query if op.norms else None
    arguments = _rope_arguments(recorder, op, queries, query_norm)._replace(
        keys=keys.address,
        values=values.address,
        key_stride=keys.stride,
        kv_heads=op.kv_heads,
        key_norm=recorder.weights.vector(op.norms.key) if op.norms else 0,
    )
    _rotate(recorder, op, arguments, values, [queries, keys])
    recorder.note_cache_write()
    if picks:
        return attend_to_picks(recorder, op, queries, picks)
    return _from_cache(recorder, op, queries)


def attend_again(
    recorder: DecoderRecorder, op: ops.SharedAttention, queries: Rows, earlier: Rows
) -> Rows:
    queries = recorder.writable(op.queries, queries)
    arguments = _rope_arguments(recorder, op.earlier, queries, op.query_norm)
    # Reading the earlier result puts this after the writes to the cache.
    _rotate(recorder, op.earlier, arguments, earlier, [queries])
    return _from_cache(recorder, op.earlier, queries)


def _variant(recorder: DecoderRecorder, op: ops.Attention) -> Variant:
    bits = recorder.cache.bits
    return Variant(recorder.isa, head_dim=op.head_dim, cache_bits=bits, latent_dim=op.latent_dim)


def _rope_arguments(
    recorder: DecoderRecorder, op: ops.Attention, queries: Rows, norm: StoredTensor | None
) -> rope.RopeArguments:
    """Return the arguments that rotate the queries alone."""
    cache, block_stride = recorder.cache.places[op]
    return rope.RopeArguments(
        rowset=queries.rowset.address,
        rows=recorder.batch.rows.address,
        queries=queries.address,
        query_stride=queries.stride,
        keys=0,
        values=0,
        key_stride=0,
        heads=op.heads,
        kv_heads=0,
        query_norm=recorder.weights.vector(norm) if norm else 0,
        key_norm=0,
        epsilon=op.norms.epsilon if op.norms else 0,
        angles=recorder.tables.of_rope(op.rope) if op.rope else 0,
        gap=op.rope.gap if op.rope else 0,
        scale=op.scale,
        growth=recorder.tables.of_growth(op.growth) if op.growth else 0,
        cache=cache,
        block_stride=block_stride,
        table_index=recorder.cache.table_indexes[op],
    )


def _rotate(
    recorder: DecoderRecorder,
    op: ops.Attention,
    arguments: rope.RopeArguments,
    read: Rows,
    written: list[Rows],
) -> None:
    pairs = (op.rope.width if op.rope else op.head_dim) // 2
    recorder.program.call(
        rope.rope,
        replace(_variant(recorder, op), rotary_pairs=pairs),
        arguments,
        read.rowset.units,
        Cost(op.width / VALUES_PER_NS + arguments.kv_heads * op.head_dim),
        reads=[read.buffer],
        writes=[rows.buffer for rows in written],
    )


def _from_cache(recorder: DecoderRecorder, op: ops.Attention, queries: Rows) -> Rows:
    """Record the attention itself, whole and perhaps in stages too."""
    batch = recorder.batch
    cache, block_stride = recorder.cache.places[op]
    output = recorder.new(op.width, queries.rowset, fills_padding=False)
    arguments = attention.AttentionArguments(
        division=batch.divisions.address(op),
        sections=batch.sections.address,
        rows=batch.rows.address,
        queries=queries.address,
        query_stride=queries.stride,
        output=output.address,
        stride=output.stride,
        kv_heads=op.kv_heads,
        group=op.heads // op.kv_heads,
        window=op.window or recorder.tables.context_length,
        cache=cache,
        block_stride=block_stride,
        table_index=recorder.cache.table_indexes[op],
        sinks=recorder.weights.vector(op.sinks.scores) if op.sinks else 0,
        causal=op.causal,
        cap=op.cap or 0.0,
        bias=recorder.weights.vector(op.bias.values) if op.bias else 0,
        bias_reach=op.bias.reach if op.bias else 0,
        sees_whole_runs=op.sees_whole_runs,
    )
    variant = _variant(recorder, op)
    recorder.need_scratch(workspace_of(variant).size)
    recorder.program.call(
        attention.attention,
        variant,
        arguments,
        batch.divisions.address(op, "whole_units"),
        Cost.long(op.kv_heads),
        reads=[queries.buffer],
        writes=[output.buffer],
    )
    if batch.divisions.may_stage(op):
        _in_stages(recorder, op, variant, arguments, queries, output)
    return output


def _in_stages(
    recorder: DecoderRecorder,
    op: ops.Attention,
    variant: Variant,
    arguments: attention.AttentionArguments,
    queries: Rows,
    output: Rows,
) -> None:
    """Record each stage as a call of its own. A step runs either these or the whole call."""
    divisions = recorder.batch.divisions
    space = workspace_of(variant)
    chunks = ceil_div(recorder.tables.context_length, CHUNK_POSITIONS)
    unit_bytes = chunks * space.tile_rows * space.summary_bytes
    summaries = recorder.program.buffer(divisions.enough_tasks * unit_bytes)
    shared = arguments._replace(summaries=summaries.address, summaries_bytes=unit_bytes)
    even_pieces = divisions.enough_tasks // math.gcd(divisions.threads, op.kv_heads)
    for stage, pieces, read, written in (
        (SUMMARISE, even_pieces, [queries.buffer], summaries),
        (MERGE, 1, [queries.buffer, summaries], output.buffer),
    ):
        recorder.program.call(
            attention.attention,
            variant,
            shared._replace(stages=stage, pieces=pieces),
            divisions.address(op, "staged_units"),
            Cost.long(op.kv_heads * pieces),
            reads=read,
            writes=[written],
        )
