"""The ops with a state: attention, the convolution and the delta rule."""

from __future__ import annotations

from triton import cdiv, next_power_of_2

from backends.cuda.kernels import recurrence
from backends.cuda.kernels.launch import launch
from backends.cuda.ops.launcher import TILE, DecoderLauncher, Rows
from backends.models import ops

# Narrow, so that one sequence's heads fill a GPU.
_STRIP = 16


def attend(r: DecoderLauncher, op: ops.Attention, queries: Rows, keys: Rows, values: Rows) -> Rows:
    norm = op.norms.query if op.norms else None
    rotated = r.attention.rotate(op, norm, queries.values, keys.values, values.values)
    return Rows(r.attention.attend(op, rotated, r.type_of(op)))


def attend_again(r: DecoderLauncher, op: ops.SharedAttention, queries: Rows, earlier: Rows) -> Rows:
    rotated = r.attention.rotate(op.earlier, op.query_norm, queries.values)
    return Rows(r.attention.attend(op.earlier, rotated, r.type_of(op)))


def convolve(r: DecoderLauncher, op: ops.Convolve, source: Rows) -> Rows:
    rows = source.values
    output = r.new(op, rows)
    launch(recurrence.convolve, len(rows), cdiv(op.width, TILE))(
        rows,
        r.weights.vector(*op.taps),
        r.weights.vector(op.bias),
        r.cache.states[op],
        r.batch.columns["run"],
        r.batch.tables,
        output,
        then_silu=op.then_silu,
        taps=len(op.taps),
        stride=rows.stride(0),
        width=op.width,
        tile=TILE,
    )
    return Rows(output)


def delta_rule(r: DecoderLauncher, op: ops.DeltaRule, **inputs: Rows) -> Rows:
    rows = [each.values for each in inputs.values()]
    output = r.new(op, rows[0])
    launch(recurrence.delta_rule, r.batch.slices, op.heads, cdiv(op.value_dim, _STRIP))(
        *rows,
        r.weights.vector(op.rates),
        r.weights.vector(op.biases),
        r.cache.states[op],
        r.batch.columns["runs"],
        r.batch.tables,
        output,
        *(each.stride(0) for each in rows),
        heads=op.heads,
        key_heads=op.key_heads,
        tiled=op.tiled,
        key_dim=op.key_dim,
        value_dim=op.value_dim,
        key_tile=next_power_of_2(op.key_dim),
        strip=_STRIP,
    )
    return Rows(output)
