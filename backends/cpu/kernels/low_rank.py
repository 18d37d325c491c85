"""output += (source @ down * scales) @ up, with each row's own adapter.

Rows are computed one by one, so no row's sums depend on another's adapter.
`weights/lora/factors.py` has the layout of the factors.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
from backends.cpu.kernels.memory import int64s, read, share
from backends.cpu.kernels.vector import (
    CACHE_LINE,
    F32,
    I16,
    I32,
    ROW_LANES,
    Emitter,
    Int,
    Pointer,
    Value,
    Variable,
)
from backends.weights.lora.factors import RANKS_AT_ONCE, TILE_COLUMNS

# A row is cut into this many parts, so that threads can share a single one.
ROW_PARTS = 4
_PREFETCH_BYTES = 2048
_TILE_BYTES = 2 * TILE_COLUMNS


def _load_factor(address: Value) -> Value:
    return address.load(I16, ROW_LANES).convert("sext", I32).convert("sitofp", F32)


@microkernel
def shrink_ranks(
    e: Emitter,
    variant: Variant,
    source: Pointer,
    inputs: Int,
    down: Pointer,
    scales: Pointer,
    target: Pointer,
) -> None:
    """Multiply one row by the next few rows of `down`."""
    row_bytes = inputs * 2
    following = down + row_bytes * RANKS_AT_ONCE
    totals = [Variable(e.floats(0)) for _ in range(RANKS_AT_ONCE)]
    with e.loop(0, inputs, ROW_LANES) as column:
        for line in range(0, 2 * ROW_LANES * RANKS_AT_ONCE, CACHE_LINE):
            e.prefetch(following + column * (2 * RANKS_AT_ONCE) + line)
        values = (source + column * 4).load(F32, ROW_LANES)
        for rank, total in enumerate(totals):
            total.add_product(values, _load_factor(down + row_bytes * rank + column * 2))
    for rank, total in enumerate(totals):
        (target + 4 * rank).store(total.get().total() * (scales + 4 * rank).load(F32))


@microkernel
def expand_tiles(
    e: Emitter,
    variant: Variant,
    shrunk: Pointer,
    rank: Int,
    up: Pointer,
    tiles: Int,
    output: Pointer,
) -> None:
    """Add one row's product with some tiles of `up` to the output."""
    starts = range(0, TILE_COLUMNS, ROW_LANES)
    with e.loop(0, tiles) as tile:
        totals = [Variable(e.floats(0)) for _ in starts]
        with e.loop(0, rank) as index:
            line = up + (tile * rank + index) * _TILE_BYTES
            e.prefetch(line + _PREFETCH_BYTES)
            value = (shrunk + index * 4).load(F32)
            for start, total in zip(starts, totals, strict=True):
                total.add_product(_load_factor(line + 2 * start), value)
        for start, total in zip(starts, totals, strict=True):
            place = output + (tile * TILE_COLUMNS + start) * 4
            place.store(place.load(F32, ROW_LANES) + total.get())


class AdaptedRow(NamedTuple):
    row: int
    # The address of its adapter's `FactorsRecord`s, one for each matrix.
    factors: int


class FactorsRecord(NamedTuple):
    rank: int  # 0 where the adapter leaves the matrix alone.
    scales: int
    down: int
    up: int


ADAPTED_ROW_BYTES = 8 * len(AdaptedRow._fields)
FACTORS_BYTES = 8 * len(FactorsRecord._fields)


class LowRankArguments(NamedTuple):
    units: int  # The address of the number of adapted rows.
    adapted_rows: int
    matrix: int
    # The source for `shrink`, and the output for `expand`.
    rows: int
    stride: int
    shrunk: int
    shrunk_stride: int


@helper
def _places(args: LowRankArguments, index: int) -> tuple[FactorsRecord, int, int]:
    """Return an adapted row's factors, its address, and that of its shrunk form."""
    adapted = read(AdaptedRow, args.adapted_rows + index * ADAPTED_ROW_BYTES)
    factors = read(FactorsRecord, adapted.factors + args.matrix * FACTORS_BYTES)
    return factors, args.rows + adapted.row * args.stride, args.shrunk + index * args.shrunk_stride


def shrink(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(LowRankArguments, arguments)
        inputs = args.stride // 4
        start, stop = share(int64s(args.units)[0] * ROW_PARTS, task, tasks)
        for number in range(start, stop):
            factors, source, shrunk = _places(args, number // ROW_PARTS)
            first, end = share(factors.rank // RANKS_AT_ONCE, number % ROW_PARTS, ROW_PARTS)
            for rank in range(first * RANKS_AT_ONCE, end * RANKS_AT_ONCE, RANKS_AT_ONCE):
                down = factors.down + rank * inputs * 2
                shrink_ranks(
                    tag, source, inputs, down, factors.scales + 4 * rank, shrunk + 4 * rank
                )

    return kernel


def expand(variant: Variant) -> Kernel:
    tag = str(variant)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(LowRankArguments, arguments)
        tiles = args.stride // 4 // TILE_COLUMNS
        start, stop = share(int64s(args.units)[0] * ROW_PARTS, task, tasks)
        for number in range(start, stop):
            factors, output, shrunk = _places(args, number // ROW_PARTS)
            if factors.rank:
                first, end = share(tiles, number % ROW_PARTS, ROW_PARTS)
                up = factors.up + first * factors.rank * _TILE_BYTES
                columns = output + first * TILE_COLUMNS * 4
                expand_tiles(tag, shrunk, factors.rank, up, end - first, columns)

    return kernel
