"""The ops of an encoder."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.kernels import encoding as kernels
from backends.cuda.kernels.launch import launch
from backends.cuda.ops.launcher import Launcher, Rows
from backends.cuda.ops.rowwise import look_up_rows
from backends.models import ops

_QUERIES_IN_A_TILE = 64
_KEYS_IN_A_TILE = 32
# Tensor cores take no narrower operand.
_NARROWEST_TILE = 16


def attend(
    launcher: Launcher,
    op: ops.FullAttention,
    queries: Rows,
    keys: Rows,
    values: Rows,
    angles: Rows | None = None,
    windows: Rows | None = None,
) -> Rows:
    count = len(queries.values)
    output = launcher.new(op, queries.values)
    launch(kernels.attend_to_all, cdiv(count, _QUERIES_IN_A_TILE), op.heads)(
        _prepare_heads(launcher, op, queries, angles),
        _prepare_heads(launcher, op, keys, angles),
        _prepare_heads(launcher, op, values, None),
        windows.values.to(torch.int32).contiguous() if windows else None,
        output,
        count,
        op.scale * math.log2(math.e),
        heads=op.heads,
        head_dim=op.head_dim,
        tile=max(_NARROWEST_TILE, next_power_of_2(op.head_dim)),
        tile_q=_QUERIES_IN_A_TILE,
        tile_kv=_KEYS_IN_A_TILE,
        num_stages=1 if launcher.dtype == torch.float32 else 3,
    )
    return Rows(output)


def _prepare_heads(
    launcher: Launcher, op: ops.FullAttention, rows: Rows, angles: Rows | None
) -> torch.Tensor:
    output = rows.values.new_empty(rows.values.shape, dtype=launcher.dtype)
    launch(kernels.prepare_heads, len(output))(
        rows.values,
        angles.values.contiguous() if angles else None,
        output,
        largest=torch.finfo(launcher.dtype).max,
        stride=rows.values.stride(0),
        heads=op.heads,
        head_dim=op.head_dim,
        head_tile=next_power_of_2(op.heads),
        tile=next_power_of_2(op.head_dim),
    )
    return output


def merge_rows(launcher: Launcher, op: ops.MergeRows, source: Rows) -> Rows:
    return Rows(source.values.reshape(-1, op.width))


def look_up(launcher: Launcher, op: ops.LookUp, numbers: Rows) -> Rows:
    ids = numbers.values[:, 0].clamp(0, op.table.outputs - 1).to(torch.int32).contiguous()
    return look_up_rows(launcher, op, ids, last_tokens=ids)


def standardise(launcher: Launcher, op: ops.Standardise, source: Rows) -> Rows:
    mean = launcher.weights.vector(op.mean)
    scale = launcher.weights.vector(op.scale)
    assert mean is not None
    assert scale is not None
    values = (source.spread() - mean) * scale
    return replace(source, values=values.to(launcher.type_of(op)))
