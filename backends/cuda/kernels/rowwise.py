# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that treat each row alone: embedding, norms and totals; and pooling."""

import triton
import triton.language as tl

from backends.cuda.kernels.formats import TILE_K, load_tile

_FIRST, _END, _WEIGHT, _STEP, _DIVISOR, _LARGEST = (tl.constexpr(at) for at in range(6))
_POOLED_FIELDS = tl.constexpr(6)


@triton.jit(do_not_specialize=["count"])
def embed(
    ids,
    last_tokens,
    table,
    output,
    count,
    height: tl.constexpr,
    width: tl.constexpr,
    layout: tl.constexpr,
    tile: tl.constexpr,
):
    """Look rows up. The id `-1 - slot` stands for the token last drawn in that batch slot."""
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    start = tl.program_id(1) * TILE_K
    given = tl.load(ids + rows, mask=rows < count, other=0)
    entries = tl.maximum(given, tl.load(last_tokens - 1 - given, mask=given < 0, other=0))
    values = load_tile(table, entries, start, height, width, layout).to(tl.float32)
    columns = start + tl.arange(0, TILE_K)[None, :]
    mask = (rows < count)[:, None] & (columns < width)
    tl.store(output + rows.to(tl.int64)[:, None] * width + columns, values, mask=mask)


@triton.jit
def norm(
    inputs,
    weight,
    bias,
    output,
    epsilon,
    stride: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    weight_size: tl.constexpr,
    head_tile: tl.constexpr,
    tile: tl.constexpr,
):
    """Apply the RMS norm to each head, or with a `bias` the layer norm."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, tile)[None, :]
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None]
    at = head * size + columns
    mask = (head < heads) & (columns < size)
    values = tl.load(inputs + row * stride + at, mask=mask, other=0.0)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / size, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / size + epsilon)
    if weight_size == size:
        values *= tl.load(weight + columns, mask=columns < size, other=0.0)
    else:
        values *= tl.load(weight + at, mask=mask, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < size, other=0.0)
    tl.store(output + row * (heads * size) + at, values, mask=mask)


@triton.jit
def part_totals(inputs, output, stride: tl.constexpr, size: tl.constexpr, tile: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    columns = tl.arange(0, tile)
    values = tl.load(inputs + row * stride + part * size + columns, columns < size, other=0.0)
    tl.store(output + row * tl.num_programs(1) + part, tl.sum(values))


@triton.jit
def pool(inputs, records, output, stride: tl.constexpr, width: tl.constexpr, tile: tl.constexpr):
    """Make a vector of some rows. `records` has each one's `PooledRows`, as floats."""
    index = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    record = records + _POOLED_FIELDS * index
    begin = tl.load(record + _FIRST).to(tl.int32)
    end = tl.load(record + _END).to(tl.int32)
    total = tl.zeros((tile, tile), tl.float32)
    largest = tl.full((tile, tile), float("-inf"), tl.float32)
    for first in range(begin, end, tile):
        rows = first + tl.arange(0, tile)[:, None]
        mask = (rows < end) & (columns < width)[None, :]
        values = tl.load(inputs + rows.to(tl.int64) * stride + columns[None, :], mask, other=0.0)
        total += values * (tl.load(record + _WEIGHT) + (rows - begin) * tl.load(record + _STEP))
        largest = tl.where(mask, tl.maximum(largest, values), largest)
    summed = tl.sum(total, 0)
    # The sum keeps a NaN, which a maximum would hide.
    peak = tl.max(largest, 0) + 0.0 * summed
    vector = tl.where(tl.load(record + _LARGEST) != 0, peak, summed / tl.load(record + _DIVISOR))
    tl.store(output + index * width + columns, vector, mask=columns < width)
