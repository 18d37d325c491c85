"""Cuts matrix products into enough blocks to fill a GPU, and launches them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv

from backends.cuda.kernels import matmul
from backends.cuda.kernels.launch import launch
from backends.cuda.layouts import STEP
from backends.cuda.weights import Matrix

# An H100's multiprocessors. Bits depend on it, so it is the same for every card.
ENOUGH_BLOCKS = 132
_SHORTEST_SEGMENT = 256


class Tile(NamedTuple):
    rows: int
    # At least 64: below that, Hopper would multiply with another instruction.
    outputs: int
    stages: int

    def blocks(self, count: int, outputs: int) -> int:
        return -(-count // self.rows) * -(-outputs // self.outputs)

    def options(self) -> dict[str, int]:
        shape = {"tile_rows": self.rows, "tile_outputs": self.outputs}
        return shape | {"num_warps": self.outputs // 16, "num_stages": self.stages}


_SMALL, _MEDIUM = Tile(16, 64, 6), Tile(64, 64, 4)
_LARGE = Tile(128, 128, 3), Tile(128, 64, 4)
_FLOAT32 = Tile(32, 64, 2)


@dataclass(frozen=True)
class Routing:
    members: torch.Tensor  # [expert, at most one for each token]
    counts: torch.Tensor
    routing_weights: torch.Tensor  # [token, choice]


@functools.cache
def _segment(outputs: int, width: int) -> int:
    tiles = _SMALL.blocks(1, outputs)
    wanted = -(-2 * ENOUGH_BLOCKS // tiles) if tiles < ENOUGH_BLOCKS else 1
    return max(_SHORTEST_SEGMENT, -(-width // (wanted * STEP)) * STEP)


def cut(count: int, matrix: Matrix, dtype: torch.dtype) -> tuple[Tile, int]:
    """The tile for this many rows before any dispatch, and how many programs share its sum."""
    outputs = matrix.outputs
    if dtype == torch.float32:
        tile = _FLOAT32
    elif count <= _SMALL.rows or (matrix.experts > 1 and count <= _MEDIUM.rows):
        tile = _SMALL
    elif count <= _MEDIUM.rows or matrix.experts > 1:
        tile = _MEDIUM
    else:
        filling = (each for each in _LARGE if each.blocks(count, outputs) >= ENOUGH_BLOCKS)
        tile = next(filling, _MEDIUM)
    if matrix.experts > 1 or tile.blocks(count, outputs) >= ENOUGH_BLOCKS:
        return tile, 1
    return tile, -(-matrix.width // _segment(outputs, matrix.width))


def counts_with_new_kernels(matrices: Iterable[Matrix], dtype: torch.dtype, most: int) -> list[int]:
    """Numbers of rows that together meet every way in which these matrices are cut."""
    shapes = {(each.experts, each.outputs, each.width): each for each in matrices}.values()
    counts = [*range(1, most, _SMALL.rows), most]
    firsts = {(each, cut(count, each, dtype)): count for each in shapes for count in counts[::-1]}
    return sorted({*firsts.values(), most})


def _shape(matrix: Matrix) -> dict[str, Any]:
    return {name: getattr(matrix, name) for name in ("outputs", "height", "width", "layout")}


class Multiplier:
    def __init__(self, device: torch.device) -> None:
        # Each launch leaves them at zero.
        self._arrivals = torch.zeros(ENOUGH_BLOCKS, dtype=torch.int32, device=device)

    def __call__(
        self, rows: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        count = len(rows)
        tile, sharers = cut(count, matrix, rows.dtype)
        output = rows.new_empty((count, matrix.outputs), dtype=torch.float32)
        partials = output.new_empty(sharers, *output.shape) if sharers > 1 else None
        launch(matmul.matmul, cdiv(count, tile.rows), cdiv(matrix.outputs, tile.outputs), sharers)(
            rows,
            matrix.values,
            matrix.bias,
            residual,
            output,
            partials,
            self._arrivals,
            count,
            segment=_segment(matrix.outputs, matrix.width),
            **_shape(matrix),
            **tile.options(),
        )
        return output

    def by_experts(self, rows: torch.Tensor, matrix: Matrix, routing: Routing) -> torch.Tensor:
        """`rows` has a row for each token, or already one for each of its choices."""
        count = routing.routing_weights.numel()
        tile, _ = cut(len(routing.routing_weights), matrix, rows.dtype)
        output = rows.new_empty((count, matrix.outputs), dtype=torch.float32)
        launch(matmul.grouped_matmul, cdiv(matrix.outputs, tile.outputs), matrix.experts)(
            rows,
            matrix.values,
            matrix.bias,
            routing.members,
            routing.counts,
            output,
            len(routing.routing_weights),
            copies=count // len(rows),
            **_shape(matrix),
            **tile.options(),
        )
        return output
