"""Attention to the keys and values that an encoder has left in the cross cache."""

from __future__ import annotations

from triton import next_power_of_2

from backends.cuda.kernels.cross_attention import attend_across
from backends.cuda.kernels.launch import launch
from backends.cuda.ops.launcher import DecoderLauncher, Rows
from backends.models import ops

_KEYS_IN_A_TILE = 64


def attend(launcher: DecoderLauncher, op: ops.CrossAttention, queries: Rows) -> Rows:
    cache = launcher.cross_cache
    if cache.queries is not None:
        cache.queries[op.index] = queries.values
    keys, values = (cache.memory[name] for name in op.source_names(op.index))
    output = launcher.new(op, queries.values)
    launch(attend_across, len(output), op.heads)(
        queries.values,
        keys,
        values,
        launcher.batch.columns["cross_slot"],
        output,
        query_stride=queries.values.stride(0),
        heads=op.heads,
        head_dim=op.head_dim,
        length=op.length,
        tile=next_power_of_2(op.head_dim),
        tile_kv=_KEYS_IN_A_TILE,
    )
    return Rows(output)
