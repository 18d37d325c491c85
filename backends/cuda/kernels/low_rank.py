# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""output += (source @ down * scales) @ up, with each row's own adapter.

A program has one row, so no sum depends on another. `weights/lora/factors.py` has the layout.
"""

import triton
import triton.language as tl

from backends.weights.lora import factors

RANKS_AT_ONCE = tl.constexpr(factors.RANKS_AT_ONCE)
MAX_RANK = tl.constexpr(factors.MAX_RANK)
_TILE_COLUMNS = tl.constexpr(factors.TILE_COLUMNS)
# The fields of a matrix's record in an adapter's table. All but the rank are addresses.
_RANK, _SCALES, _DOWN, _UP = (tl.constexpr(at) for at in range(4))
FIELDS = tl.constexpr(4)


@triton.jit
def _row_and_record(adapted_rows, matrix):
    pair = adapted_rows + 2 * tl.program_id(0)
    table = tl.load(pair + 1).to(tl.pointer_type(tl.int64))
    return tl.load(pair), table + matrix * FIELDS


@triton.jit(do_not_specialize=["matrix"])
def shrink(adapted_rows, matrix, source, shrunk, width: tl.constexpr, tile: tl.constexpr):
    """Multiply a row by a few rows of its adapter's `down`."""
    row, record = _row_and_record(adapted_rows, matrix)
    first = tl.program_id(1) * RANKS_AT_ONCE
    if first < tl.load(record + _RANK):
        ranks = first + tl.arange(0, RANKS_AT_ONCE)
        padded = (width + _TILE_COLUMNS - 1) // _TILE_COLUMNS * _TILE_COLUMNS
        down = tl.load(record + _DOWN).to(tl.pointer_type(tl.int16)) + ranks[:, None] * padded
        totals = tl.zeros([RANKS_AT_ONCE, tile], tl.float32)
        for start in range(0, width, tile):
            columns = start + tl.arange(0, tile)[None, :]
            values = tl.load(source + row * width + columns, mask=columns < width, other=0)
            weights = tl.load(down + columns, mask=columns < width, other=0)
            totals += values.to(tl.float32) * weights.to(tl.float32)
        scales = tl.load(tl.load(record + _SCALES).to(tl.pointer_type(tl.float32)) + ranks)
        tl.store(shrunk + tl.program_id(0) * MAX_RANK + ranks, tl.sum(totals, 1) * scales)


@triton.jit(do_not_specialize=["matrix"])
def expand(
    adapted_rows,
    matrix,
    shrunk,
    output,
    stride: tl.constexpr,
    first_column: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
):
    """Add a shrunk row's product with its adapter's `up` to some columns of the output."""
    row, record = _row_and_record(adapted_rows, matrix)
    rank = tl.load(record + _RANK)
    if rank > 0:
        columns = tl.program_id(1) * tile + tl.arange(0, tile)
        is_inside = columns < width
        offsets = columns // _TILE_COLUMNS * rank * _TILE_COLUMNS + columns % _TILE_COLUMNS
        up = tl.load(record + _UP).to(tl.pointer_type(tl.int16)) + offsets
        total = tl.zeros([tile], tl.float32)
        for index in range(rank):
            weights = tl.load(up + index * _TILE_COLUMNS, mask=is_inside, other=0)
            total += tl.load(shrunk + tl.program_id(0) * MAX_RANK + index) * weights.to(tl.float32)
        place = output + row * stride + first_column + columns
        tl.store(place, tl.load(place, mask=is_inside) + total, mask=is_inside)
