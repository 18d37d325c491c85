"""Attention: write the step's keys and values to the cache, then attend from it."""

from __future__ import annotations

import math
from dataclasses import replace

from backends.cpu.kernels import attention, rope, workspace
from backends.cpu.kernels.attention_stages import mixed_at_once
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import VALUES_PER_NS, DecoderRecorder
from backends.cpu.program import Cost
from backends.cpu.rows import Rows
from backends.models import ops
from backends.weights.tensors import StoredTensor

# With fewer, two threads would read the same line of values.
_DIMENSIONS_IN_A_LINE = 32


def attend(r: DecoderRecorder, op: ops.Attention, queries: Rows, keys: Rows, values: Rows) -> Rows:
    queries, keys = r.writable(op.queries, queries), r.writable(op.keys, keys)
    arguments = _rope_arguments(r, op, queries, op.norms.query if op.norms else None)._replace(
        keys=keys.address,
        values=values.address,
        key_stride=keys.stride,
        kv_heads=op.kv_heads,
        key_norm=r.weights.vector(op.norms.key) if op.norms else 0,
    )
    _rotate(r, op, arguments, values, [queries, keys])
    return _from_cache(r, op, queries)


def attend_again(r: DecoderRecorder, op: ops.SharedAttention, queries: Rows, earlier: Rows) -> Rows:
    queries = r.writable(op.queries, queries)
    # Reading the earlier result puts this after the writes to the cache.
    _rotate(
        r, op.earlier, _rope_arguments(r, op.earlier, queries, op.query_norm), earlier, [queries]
    )
    return _from_cache(r, op.earlier, queries)


def _rope_arguments(
    r: DecoderRecorder, op: ops.Attention, queries: Rows, norm: StoredTensor | None
) -> rope.RopeArguments:
    """For the queries alone."""
    cache, block_stride = r.cache.places[op]
    return rope.RopeArguments(
        rowset=queries.rowset.address,
        rows=r.batch.rows.address,
        queries=queries.address,
        query_stride=queries.stride,
        keys=0,
        values=0,
        key_stride=0,
        heads=op.heads,
        kv_heads=0,
        query_norm=r.weights.vector(norm) if norm else 0,
        key_norm=0,
        epsilon=op.norms.epsilon if op.norms else 0,
        angles=r.table(op.rope),
        gap=op.rope.gap if op.rope else 0,
        scale=op.scale,
        growth=r.table(op.growth),
        cache=cache,
        block_stride=block_stride,
        table_index=r.cache.layout.table_index(op),
    )


def _rotate(
    r: DecoderRecorder,
    op: ops.Attention,
    arguments: rope.RopeArguments,
    read: Rows,
    written: list[Rows],
) -> None:
    pairs = (op.rope.width if op.rope else op.head_dim) // 2
    r.program.call(
        rope.rope,
        Variant(r.isa, head_dim=op.head_dim, form=str(pairs), cache_bits=r.cache.bits),
        arguments,
        read.rowset.units,
        Cost(op.width / VALUES_PER_NS + arguments.kv_heads * op.head_dim),
        reads=[read.buffer],
        writes=[rows.buffer for rows in written],
    )


def _from_cache(r: DecoderRecorder, op: ops.Attention, queries: Rows) -> Rows:
    batch, (cache, block_stride) = r.batch, r.cache.places[op]
    output = r.new(op.width, queries.rowset, fills_padding=False)
    arguments = attention.AttentionArguments(
        division=batch.divisions.address(op),
        spans=batch.spans.address,
        rows=batch.rows.address,
        queries=queries.address,
        output=output.address,
        stride=output.stride,
        kv_heads=op.kv_heads,
        group=op.heads // op.kv_heads,
        window=op.window or r.context_length,
        cache=cache,
        block_stride=block_stride,
        table_index=r.cache.layout.table_index(op),
        score_stride=workspace.score_stride(r.isa, r.context_length),
        sinks=r.weights.vector(op.sinks.scores) if op.sinks else 0,
        causal=op.causal,
        workspace_bytes=workspace.workspace_bytes(r.isa, r.context_length),
    )
    variant = Variant(r.isa, head_dim=op.head_dim, cache_bits=r.cache.bits)
    r.need_scratch(workspace.BUNDLE_TILES * arguments.workspace_bytes)
    r.program.call(
        attention.attention,
        variant,
        arguments,
        batch.divisions.address(op, "whole_units"),
        Cost.long(op.kv_heads),
        reads=[queries.buffer],
        writes=[output.buffer],
    )
    if batch.divisions.may_stage(op):
        _in_stages(r, op, variant, arguments, queries, output)
    return output


def _in_stages(
    r: DecoderRecorder,
    op: ops.Attention,
    variant: Variant,
    arguments: attention.AttentionArguments,
    queries: Rows,
    output: Rows,
) -> None:
    """A step runs either these calls or the whole one."""
    divisions = r.batch.divisions
    spaces = r.program.buffer(divisions.enough_tasks * arguments.workspace_bytes)
    shared = arguments._replace(workspaces=spaces.address)
    even = divisions.enough_tasks // math.gcd(divisions.threads, op.kv_heads)
    if op.kv_heads * op.head_dim < divisions.threads * mixed_at_once(variant):
        variant = replace(variant, form=str(_DIMENSIONS_IN_A_LINE))
    mixed = max(mixed_at_once(variant), _DIMENSIONS_IN_A_LINE)
    for stage, pieces, read, written in (
        (attention.SCORE, even, queries.buffer, spaces),
        (attention.WEIGH, r.isa.attention_rows, spaces, spaces),
        (attention.MIX, -(-op.head_dim // mixed), spaces, output.buffer),
    ):
        r.program.call(
            attention.attention,
            variant,
            shared._replace(stages=stage, pieces=pieces),
            divisions.address(op, "staged_units"),
            Cost.long(op.kv_heads * pieces),
            reads=[read],
            writes=[written],
        )
