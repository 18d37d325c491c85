"""Attention: write the step's keys and values to the cache, then attend from it."""

from __future__ import annotations

from backends.cpu.kernels import attention, rope
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import VALUES_PER_NS, Recorder
from backends.cpu.program import Cost
from backends.cpu.rows import Rows
from backends.models import ops

_LONGER_THAN_ANY_TASK_NS = 1_000_000


def attend(r: Recorder, op: ops.Attention, queries: Rows, keys: Rows, values: Rows) -> Rows:
    batch, variant = r.batch, Variant(r.isa, head_dim=op.head_dim)
    queries = r.writable(op.queries, queries)
    _rotate_and_cache(r, op, variant, queries, r.writable(op.keys, keys), values)
    output = r.new(op.width, queries.rowset, fills_padding=False)
    arguments = attention.AttentionArguments(
        span_count=batch.span_count_address,
        spans=batch.spans.address,
        rows=batch.rows.address,
        queries=queries.address,
        output=output.address,
        stride=output.stride,
        kv_heads=op.kv_heads,
        group=op.heads // op.kv_heads,
        window=op.window or r.context_length,
        cache=r.cache.addresses[op],
        block_stride=r.cache.block_stride,
        score_stride=attention.score_stride(r.isa, r.context_length),
    )
    r.need_scratch(attention.scratch_bytes(r.isa, r.context_length))
    r.program.call(
        attention.attention,
        variant,
        arguments,
        batch.span_count_address,
        Cost(_LONGER_THAN_ANY_TASK_NS, op.kv_heads),
        reads=[queries.buffer],
        writes=[output.buffer],
    )
    return output


def _rotate_and_cache(
    r: Recorder, op: ops.Attention, variant: Variant, queries: Rows, keys: Rows, values: Rows
) -> None:
    arguments = rope.RopeArguments(
        rowset=queries.rowset.address,
        rows=r.batch.rows.address,
        queries=queries.address,
        query_stride=queries.stride,
        keys=keys.address,
        values=values.address,
        key_stride=keys.stride,
        heads=op.heads,
        kv_heads=op.kv_heads,
        query_norm=r.weights.vector(op.norms.query) if op.norms else 0,
        key_norm=r.weights.vector(op.norms.key) if op.norms else 0,
        epsilon=op.norms.epsilon if op.norms else 0,
        angles=r.angles(op.rope) if op.rope else 0,
        scale=op.scale,
        cache=r.cache.addresses[op],
        block_stride=r.cache.block_stride,
    )
    r.program.call(
        rope.rope,
        variant,
        arguments,
        queries.rowset.units,
        Cost(queries.width / VALUES_PER_NS + keys.width),
        reads=[values.buffer],
        writes=[queries.buffer, keys.buffer],
    )
