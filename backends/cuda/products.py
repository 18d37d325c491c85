"""Launches matrix products."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from triton import cdiv

from backends.cuda.kernels import matmul
from backends.cuda.kernels.launch import launch
from backends.cuda.weights import Matrix

# No tile has fewer than 64 rows: below that, Hopper would multiply with another instruction.
_NARROW = {"tile_m": 64, "tile_n": 32, "num_warps": 4, "num_stages": 6}
_WIDE = {"tile_m": 128, "tile_n": 128, "num_warps": 8, "num_stages": 3}
_GROUPED = {"tile_m": 64, "tile_n": 64, "num_warps": 4, "num_stages": 4}
_FLOAT32 = {"tile_m": 64, "tile_n": 64, "num_warps": 8, "num_stages": 2}
MOST_NARROW_ROWS = 128


@dataclass(frozen=True)
class Routing:
    members: torch.Tensor  # [expert, at most one for each token]
    counts: torch.Tensor
    shares: torch.Tensor  # [token, choice]


def _shape(matrix: Matrix) -> dict[str, int | str]:
    return {name: getattr(matrix, name) for name in ("outputs", "width", "stride", "layout")}


def multiply(rows: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None) -> torch.Tensor:
    count = len(rows)
    tiles = _NARROW if count <= MOST_NARROW_ROWS else _WIDE
    tiles = _FLOAT32 if rows.dtype == torch.float32 else tiles
    output = rows.new_empty((count, matrix.outputs), dtype=torch.float32)
    launch(matmul.matmul, cdiv(count, tiles["tile_m"]), cdiv(matrix.outputs, tiles["tile_n"]))(
        rows, matrix.values, matrix.bias, residual, output, count, **_shape(matrix), **tiles
    )
    return output


def multiply_by_experts(rows: torch.Tensor, matrix: Matrix, routing: Routing) -> torch.Tensor:
    """`rows` has a row for each token, or already one for each of its choices."""
    tiles = _FLOAT32 if rows.dtype == torch.float32 else _GROUPED
    count = routing.shares.numel()
    output = rows.new_empty((count, matrix.outputs), dtype=torch.float32)
    launch(matmul.grouped_matmul, cdiv(matrix.outputs, tiles["tile_n"]), len(matrix.values))(
        rows,
        matrix.values,
        routing.members,
        routing.counts,
        output,
        len(routing.shares),
        copies=count // len(rows),
        **_shape(matrix),
        **tiles,
    )
    return output
