"""The ops that treat each row alone."""

from __future__ import annotations

from dataclasses import replace

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.kernels import rowwise
from backends.cuda.kernels.elementwise import elementwise
from backends.cuda.kernels.launch import launch
from backends.cuda.layouts import TILE_K
from backends.cuda.ops.launcher import TILE, DecoderLauncher, Launcher, Rows
from backends.models import ops

_EMBEDDED_ROWS = 16


def embed(launcher: DecoderLauncher, op: ops.Embed) -> Rows:
    ids = launcher.batch.columns[op.by][: launcher.batch.rows]
    return look_up_rows(launcher, op, ids, launcher.last_tokens)


def look_up_rows(
    launcher: Launcher, op: ops.Op, ids: torch.Tensor, last_tokens: torch.Tensor
) -> Rows:
    """Return rows of an op's table. Only a negative id reads `last_tokens`."""
    table = launcher.weights.matrices[op]
    count = len(ids)
    output = table.values.new_empty((count, op.width), dtype=torch.float32)
    launch(rowwise.embed, cdiv(count, _EMBEDDED_ROWS), cdiv(op.width, TILE_K))(
        ids,
        last_tokens,
        table.values,
        output,
        count,
        height=table.height,
        width=table.width,
        layout=table.layout,
        tile=_EMBEDDED_ROWS,
    )
    return Rows(output)


def embed_ngrams(launcher: DecoderLauncher, op: ops.NgramEmbed) -> Rows:
    return Rows(launcher.ngram_rows[op][: launcher.batch.rows])


def apply_features(launcher: DecoderLauncher, op: ops.ApplyFeatures, source: Rows) -> Rows:
    rows = launcher.writable(op.source, source)
    for places, values in launcher.batch.media.features:
        base = rows.index_select(0, places) if op.level else 0
        rows.index_copy_(0, places, values[:, op.level] + base)
    return Rows(rows)


def sum_over_ranks(launcher: DecoderLauncher, op: ops.SumOverRanks, source: Rows) -> Rows:
    return replace(source, values=launcher.group.sum(launcher.writable(op.source, source)))


def norm(launcher: Launcher, op: ops.RmsNorm | ops.HeadNorm | ops.LayerNorm, source: Rows) -> Rows:
    rows = source.spread()
    heads = op.parts if isinstance(op, ops.PartNorm) else op.width // op.weight.shape[0]
    size = op.width // heads
    tile = next_power_of_2(size)
    output = launcher.new(op, rows)
    head_tile = min(next_power_of_2(heads), cdiv(TILE, tile))
    launch(rowwise.norm, len(rows), cdiv(heads, head_tile))(
        rows,
        launcher.weights.vector(op.weight),
        launcher.weights.vector(op.bias) if isinstance(op, ops.LayerNorm) else None,
        output,
        op.epsilon,
        stride=rows.stride(0),
        heads=heads,
        size=size,
        weight_size=op.weight.shape[0],
        head_tile=head_tile,
        tile=tile,
        num_warps=8,
    )
    return replace(source, values=output)


def _elementwise(
    launcher: Launcher,
    op: ops.Op,
    function: str,
    source: Rows,
    other: Rows | None = None,
    *,
    factor: float = 1,
    limit: float = 1,
) -> Rows:
    left = source.spread()
    right = other.spread() if other else None
    output = launcher.new(op, left)
    launch(elementwise, len(left), cdiv(op.width, TILE))(
        left,
        right,
        output,
        float(factor),
        float(limit),
        function=function,
        width=op.width,
        left_stride=left.stride(0),
        right_stride=0 if right is None else right.stride(0),
        right_width=0 if right is None else right.shape[1],
        tile=TILE,
    )
    return replace(source, values=output)


def add(launcher: Launcher, op: ops.Add, left: Rows, right: Rows) -> Rows:
    return _elementwise(launcher, op, "add", left, right)


def gate(launcher: Launcher, op: ops.Gate, gate: Rows, up: Rows) -> Rows:
    activation = op.activation
    return _elementwise(
        launcher, op, activation.name, gate, up, factor=activation.slope, limit=activation.limit
    )


def gelu(launcher: Launcher, op: ops.Gelu, source: Rows) -> Rows:
    return _elementwise(launcher, op, "gelu" if op.approximate else "erf_gelu", source)


def row_gate(launcher: Launcher, op: ops.RowGate, source: Rows, gate: Rows) -> Rows:
    return _elementwise(launcher, op, "row_gate", source, gate)


def sigmoid(launcher: Launcher, op: ops.Sigmoid, source: Rows) -> Rows:
    return _elementwise(launcher, op, "sigmoid", source)


def signed_root(launcher: Launcher, op: ops.SignedRoot, source: Rows) -> Rows:
    return _elementwise(launcher, op, "signed_root", source, limit=op.least)


def scale(launcher: Launcher, op: ops.Scale, source: Rows) -> Rows:
    return _elementwise(launcher, op, "scale", source, factor=op.factor)


def soft_cap(launcher: Launcher, op: ops.SoftCap, source: Rows) -> Rows:
    return _elementwise(launcher, op, "cap", source, limit=op.cap)


def clamp(launcher: Launcher, op: ops.Clamp, source: Rows) -> Rows:
    return _elementwise(launcher, op, "clamp", source, factor=op.low, limit=op.high)
