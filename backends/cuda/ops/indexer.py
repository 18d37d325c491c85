"""An indexer, and attention to the runs of positions that it picks."""

from __future__ import annotations

import math

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.kernels import indexer as kernels
from backends.cuda.kernels.launch import launch
from backends.cuda.ops.launcher import TILE, DecoderLauncher, Rows
from backends.cuda.paged_attention import positions_in_a_tile, tile_of
from backends.cuda.products import ENOUGH_BLOCKS
from backends.models import ops

_RUNS_IN_A_TILE = 32


def _tables(launcher: DecoderLauncher, op: ops.Stateful) -> tuple[torch.Tensor, ...]:
    """Return each row's position, where its block table starts, and the tables."""
    batch = launcher.batch
    starts = batch.table_columns[launcher.cache.layout.table_index(op)]
    return batch.columns["position"], starts, batch.tables


def pick_runs(launcher: DecoderLauncher, op: ops.PickRuns, queries: Rows, keys: Rows) -> Rows:
    rows = len(queries.values)
    cached = launcher.cache.pages[op].keys
    rotated = queries.values.new_empty(queries.values.shape)
    shape = {"heads": op.heads, "head_dim": op.head_dim, "tile": next_power_of_2(op.head_dim)}
    launch(kernels.write_keys, rows)(
        queries.values,
        keys.values,
        launcher.batch.media.angles[op.rope],
        *_tables(launcher, op),
        rotated,
        cached,
        query_stride=queries.values.stride(0),
        key_stride=keys.values.stride(0),
        pairs=op.rope.width // 2,
        run=op.run,
        head_tile=next_power_of_2(op.heads),
        **shape,
    )

    programs = min(rows, 2 * ENOUGH_BLOCKS)
    most_runs = cdiv(launcher.context_length, op.run)
    output = rotated.new_empty(rows, op.count)
    launch(kernels.pick_runs, programs)(
        rotated,
        cached,
        *_tables(launcher, op),
        rotated.new_empty((programs, most_runs), dtype=torch.int32),
        output,
        rows,
        most_runs=most_runs,
        run=op.run,
        count=op.count,
        run_tile=_RUNS_IN_A_TILE,
        list_tile=TILE,
        num_warps=8,
        **shape,
    )
    return Rows(output)


def attend_to_picks(
    launcher: DecoderLauncher, op: ops.Attention, queries: torch.Tensor, picks: torch.Tensor
) -> torch.Tensor:
    """Attend with rotated queries, to keys and values that the cache has."""
    assert op.picks is not None
    group = op.heads // op.kv_heads
    tile = tile_of(op.head_dim)
    output = launcher.new(op, queries)
    launch(kernels.attend_to_picks, len(queries), op.kv_heads)(
        queries,
        *launcher.cache.pages[op],
        picks,
        *_tables(launcher, op),
        output,
        op.scale * math.log2(math.e),
        run=op.picks.run,
        count=op.picks.count,
        kv_heads=op.kv_heads,
        group=group,
        head_dim=op.head_dim,
        tile=tile,
        tile_q=tile_of(group),
        tile_kv=positions_in_a_tile(tile * queries.dtype.itemsize),
        num_stages=1,
    )
    return output
