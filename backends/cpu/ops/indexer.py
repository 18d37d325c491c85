"""An indexer, and attention to the runs of positions that it picks."""

from __future__ import annotations

from backends.cpu.kernels import indexer as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.workspace import workspace_of
from backends.cpu.ops.recorder import DecoderRecorder, rowwise_cost
from backends.cpu.program import Cost
from backends.cpu.rows import Rows
from backends.cpu.weights import row_stride
from backends.models import ops
from scheduler.arithmetic import ceil_div
from scheduler.config import BLOCK_SIZE


def pick_runs(recorder: DecoderRecorder, op: ops.PickRuns, queries: Rows, keys: Rows) -> Rows:
    queries = recorder.writable(op.queries, queries)
    rowset = queries.rowset
    output = recorder.new(op.width, rowset, fills_padding=False)
    cache, block_stride = recorder.cache.places[op]
    arguments = kernels.IndexArguments(
        rowset=rowset.address,
        rows=recorder.batch.rows.address,
        queries=queries.address,
        query_stride=queries.stride,
        keys=keys.address,
        key_stride=keys.stride,
        heads=op.heads,
        angles=recorder.tables.of_rope(op.rope),
        run=op.run,
        pick_count=op.count,
        cache=cache,
        block_stride=block_stride,
        table_index=recorder.cache.table_indexes[op],
        output=output.address,
        stride=output.stride,
    )
    variant = Variant(recorder.isa, head_dim=op.head_dim, rotary_pairs=op.rope.width // 2)
    recorder.program.call(
        kernels.write_keys,
        variant,
        arguments,
        rowset.units,
        rowwise_cost(queries),
        reads=[keys.buffer],
        writes=[queries.buffer],
    )
    recorder.note_cache_write()
    recorder.need_scratch(output.stride + row_stride(recorder.tables.context_length // op.run))
    recorder.program.call(
        kernels.pick_runs,
        variant,
        arguments,
        rowset.units,
        Cost.long(1),
        reads=[queries.buffer],
        writes=[output.buffer],
    )
    return output


def attend_to_picks(
    recorder: DecoderRecorder, op: ops.Attention, queries: Rows, picks: Rows
) -> Rows:
    """Record the attention of rotated queries to keys and values that the cache has."""
    assert op.picks is not None
    output = recorder.new(op.width, queries.rowset, fills_padding=False)
    cache, block_stride = recorder.cache.places[op]
    list_bytes = row_stride(ceil_div(recorder.tables.context_length, BLOCK_SIZE))
    arguments = kernels.PickedArguments(
        rowset=queries.rowset.address,
        rows=recorder.batch.rows.address,
        queries=queries.address,
        output=output.address,
        stride=output.stride,
        kv_heads=op.kv_heads,
        group=op.heads // op.kv_heads,
        picks=picks.address,
        picks_stride=picks.stride,
        run=op.picks.run,
        pick_count=op.picks.count,
        cache=cache,
        block_stride=block_stride,
        table_index=recorder.cache.table_indexes[op],
        list_bytes=list_bytes,
    )
    variant = Variant(recorder.isa, head_dim=op.head_dim, cache_bits=recorder.cache.bits)
    recorder.need_scratch(workspace_of(variant).size + 2 * list_bytes)
    recorder.program.call(
        kernels.attend_to_picks,
        variant,
        arguments,
        queries.rowset.units,
        Cost.long(op.kv_heads),
        reads=[queries.buffer, picks.buffer],
        writes=[output.buffer],
    )
    return output
