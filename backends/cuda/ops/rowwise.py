"""The ops that treat each row alone."""

from __future__ import annotations

from dataclasses import replace

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.kernels import rowwise
from backends.cuda.kernels.elementwise import elementwise
from backends.cuda.kernels.launch import launch
from backends.cuda.layouts import STEP
from backends.cuda.ops.launcher import TILE, DecoderLauncher, Launcher, Rows
from backends.models import ops

_EMBEDDED_ROWS = 16


def embed(r: DecoderLauncher, op: ops.Embed) -> Rows:
    table, count = r.weights.matrices[op], r.batch.rows
    output = table.values.new_empty((count, op.width), dtype=torch.float32)
    launch(rowwise.embed, cdiv(count, _EMBEDDED_ROWS), cdiv(op.width, STEP))(
        r.batch.columns[op.by],
        r.last_tokens,
        table.values,
        output,
        count,
        height=table.height,
        width=table.width,
        layout=table.layout,
        tile=_EMBEDDED_ROWS,
    )
    return Rows(output)


def apply_features(r: DecoderLauncher, op: ops.ApplyFeatures, source: Rows) -> Rows:
    rows = r.writable(op.source, source)
    for places, values in r.batch.media.features:
        base = rows.index_select(0, places) if op.level else 0
        rows.index_copy_(0, places, values[:, op.level] + base)
    return Rows(rows)


def sum_over_ranks(r: DecoderLauncher, op: ops.SumOverRanks, source: Rows) -> Rows:
    return replace(source, values=r.group.sum(r.writable(op.source, source)))


def norm(r: Launcher, op: ops.RmsNorm | ops.HeadNorm | ops.LayerNorm, source: Rows) -> Rows:
    rows, [size] = source.spread(), op.weight.shape
    heads, tile, output = op.width // size, next_power_of_2(size), r.new(op, rows)
    head_tile = min(next_power_of_2(heads), cdiv(TILE, tile))
    launch(rowwise.norm, len(rows), cdiv(heads, head_tile))(
        rows,
        r.weights.vector(op.weight),
        r.weights.vector(op.bias) if isinstance(op, ops.LayerNorm) else None,
        output,
        op.epsilon,
        stride=rows.stride(0),
        heads=heads,
        size=size,
        head_tile=head_tile,
        tile=tile,
        num_warps=8,
    )
    return replace(source, values=output)


def _each_value(
    r: Launcher,
    op: ops.Op,
    form: str,
    source: Rows,
    other: Rows | None = None,
    *,
    factor: float = 1,
    limit: float = 1,
) -> Rows:
    left, right = source.spread(), other.spread() if other else None
    output = r.new(op, left)
    launch(elementwise, len(left), cdiv(op.width, TILE))(
        left,
        right,
        output,
        float(factor),
        float(limit),
        form=form,
        width=op.width,
        left_stride=left.stride(0),
        right_stride=0 if right is None else right.stride(0),
        tile=TILE,
    )
    return replace(source, values=output)


def add(r: Launcher, op: ops.Add, left: Rows, right: Rows) -> Rows:
    return _each_value(r, op, "add", left, right)


def gate(r: Launcher, op: ops.Gate, gate: Rows, up: Rows) -> Rows:
    form = op.activation
    return _each_value(r, op, form.name, gate, up, factor=form.slope, limit=form.limit)


def gelu(r: Launcher, op: ops.Gelu, source: Rows) -> Rows:
    return _each_value(r, op, "gelu" if op.approximate else "exact gelu", source)


def weigh(r: Launcher, op: ops.RowGate, source: Rows, gate: Rows) -> Rows:
    return _each_value(r, op, "weigh", source, gate)


def sigmoid(r: Launcher, op: ops.Sigmoid, source: Rows) -> Rows:
    return _each_value(r, op, "sigmoid", source)


def scale(r: Launcher, op: ops.Scale, source: Rows) -> Rows:
    return _each_value(r, op, "scale", source, factor=op.factor)


def soft_cap(r: Launcher, op: ops.SoftCap, source: Rows) -> Rows:
    return _each_value(r, op, "cap", source, limit=op.cap)
