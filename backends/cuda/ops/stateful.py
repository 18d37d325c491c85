"""The ops with a state: attention, the convolution and the recurrences of matrices."""

from __future__ import annotations

from triton import cdiv, next_power_of_2

from backends.cuda.kernels import recurrence
from backends.cuda.kernels.launch import launch
from backends.cuda.ops.indexer import attend_to_picks
from backends.cuda.ops.launcher import TILE, DecoderLauncher, Rows
from backends.models import ops

# Narrow, so that one sequence's heads fill a GPU.
_STRIP = 16


def attend(
    launcher: DecoderLauncher,
    op: ops.Attention,
    queries: Rows,
    keys: Rows,
    values: Rows | None = None,
    picks: Rows | None = None,
) -> Rows:
    norm = op.norms.query if op.norms else None
    rotated = launcher.attention.rotate(
        op, norm, queries.values, keys.values, values.values if values else None
    )
    if picks:
        return Rows(attend_to_picks(launcher, op, rotated, picks.values))
    return Rows(launcher.attention.attend(op, rotated, launcher.type_of(op)))


def attend_again(
    launcher: DecoderLauncher, op: ops.SharedAttention, queries: Rows, earlier: Rows
) -> Rows:
    rotated = launcher.attention.rotate(op.earlier, op.query_norm, queries.values)
    return Rows(launcher.attention.attend(op.earlier, rotated, launcher.type_of(op)))


def convolve(launcher: DecoderLauncher, op: ops.Convolve, source: Rows) -> Rows:
    rows = source.values
    output = launcher.new(op, rows)
    launch(recurrence.convolve, len(rows), cdiv(op.width, TILE))(
        rows,
        launcher.weights.vector(*op.taps),
        launcher.weights.vector(op.bias),
        launcher.cache.states[op],
        launcher.batch.columns["run"],
        launcher.batch.tables,
        output,
        then_silu=op.then_silu,
        taps=len(op.taps),
        stride=rows.stride(0),
        width=op.width,
        tile=TILE,
    )
    return Rows(output)


def update_matrices(
    launcher: DecoderLauncher,
    op: ops.DeltaRule | ops.SelectiveScan,
    strengths: Rows | None = None,
    **inputs: Rows,
) -> Rows:
    rows = [source.values for source in inputs.values()]
    output = launcher.new(op, rows[0])
    strips = cdiv(op.value_dim, _STRIP)
    launch(recurrence.update_matrices, launcher.batch.slices, op.heads, strips)(
        *rows,
        strengths.values if strengths else None,
        launcher.weights.vector(op.skips) if isinstance(op, ops.SelectiveScan) else None,
        launcher.weights.vector(op.rates),
        launcher.weights.vector(op.biases),
        launcher.cache.states[op],
        launcher.batch.columns["runs"],
        launcher.batch.tables,
        output,
        *(tensor.stride(0) for tensor in rows),
        strength_stride=strengths.values.stride(0) if strengths else 0,
        heads=op.heads,
        key_heads=op.key_heads,
        tiled=isinstance(op, ops.DeltaRule) and op.tiled,
        key_dim=op.key_dim,
        value_dim=op.value_dim,
        key_tile=next_power_of_2(op.key_dim),
        strip=_STRIP,
    )
    return Rows(output)
