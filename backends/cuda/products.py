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
from backends.cuda.layouts import TILE_K
from backends.cuda.weights import Matrix
from scheduler.arithmetic import ceil_div, round_up

# An H100's multiprocessors. Bits depend on it, so it is the same for every card.
ENOUGH_BLOCKS = 132
_SHORTEST_SEGMENT = 256


class Tile(NamedTuple):
    """The part of a product that one program computes, and the stages of its pipeline."""

    rows: int
    # At least 64: below that, Hopper would multiply with another instruction.
    outputs: int
    stages: int

    def blocks(self, count: int, outputs: int) -> int:
        return ceil_div(count, self.rows) * ceil_div(outputs, self.outputs)

    def options(self) -> dict[str, int]:
        shape = {"tile_rows": self.rows, "tile_outputs": self.outputs}
        return shape | {"num_warps": self.outputs // 16, "num_stages": self.stages}


_SMALL = Tile(16, 64, 6)
_MEDIUM = Tile(64, 64, 4)
_LARGE = Tile(128, 128, 3), Tile(128, 64, 4)
_FLOAT32 = Tile(32, 64, 2)


@dataclass(frozen=True)
class Routing:
    """Which rows each expert has, and the weights of their results."""

    members: torch.Tensor  # [expert, at most one for each token]
    counts: torch.Tensor
    routing_weights: torch.Tensor  # [token, choice]


@functools.cache
def _segment(outputs: int, width: int) -> int:
    """Return the length of the segments that a sum is cut into. It depends on the matrix alone."""
    tiles = _SMALL.blocks(1, outputs)
    wanted = ceil_div(2 * ENOUGH_BLOCKS, tiles) if tiles < ENOUGH_BLOCKS else 1
    return max(_SHORTEST_SEGMENT, round_up(ceil_div(width, wanted), TILE_K))


def _choose_tile(count: int, matrix: Matrix, dtype: torch.dtype) -> Tile:
    """Return the tile for this many rows, counted before any dispatch."""
    if dtype == torch.float32:
        return _FLOAT32
    if matrix.experts > 1:
        return _SMALL if count <= _MEDIUM.rows else _MEDIUM
    if count <= _SMALL.rows:
        return _SMALL
    if count > _MEDIUM.rows:
        for tile in _LARGE:
            if tile.blocks(count, matrix.outputs) >= ENOUGH_BLOCKS:
                return tile
    return _MEDIUM


def cut(count: int, matrix: Matrix, dtype: torch.dtype) -> tuple[Tile, int]:
    """Return the tile for this many rows, and how many programs share each of its sums."""
    tile = _choose_tile(count, matrix, dtype)
    if matrix.experts > 1 or tile.blocks(count, matrix.outputs) >= ENOUGH_BLOCKS:
        return tile, 1
    return tile, ceil_div(matrix.width, _segment(matrix.outputs, matrix.width))


def counts_with_new_kernels(matrices: Iterable[Matrix], dtype: torch.dtype, most: int) -> list[int]:
    """Return numbers of rows that together meet every way in which these matrices are cut."""
    by_shape = {(matrix.experts, matrix.outputs, matrix.width): matrix for matrix in matrices}
    counts = {most}
    for matrix in by_shape.values():
        first_with_cut: dict[tuple[Tile, int], int] = {}
        for count in [*range(1, most, _SMALL.rows), most]:
            first_with_cut.setdefault(cut(count, matrix, dtype), count)
        counts.update(first_with_cut.values())
    return sorted(counts)


def _shape(matrix: Matrix) -> dict[str, Any]:
    return {name: getattr(matrix, name) for name in ("outputs", "height", "width", "layout")}


class Multiplier:
    """Launches matrix products."""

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
        """Multiply by each expert's matrix. `rows` has one for each token, or for each choice."""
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
