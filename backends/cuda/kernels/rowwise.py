# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that treat each row alone: embedding and norms; and the mean of a prompt's rows."""

import triton
import triton.language as tl

from backends.cuda.kernels.formats import TILE_K, load_tile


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
    values *= tl.load(weight + columns, mask=columns < size, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=columns < size, other=0.0)
    tl.store(output + row * (heads * size) + at, values, mask=mask)


@triton.jit
def average(inputs, ranges, output, stride: tl.constexpr, width: tl.constexpr, tile: tl.constexpr):
    """Average each prompt's rows. `ranges` has the first row and the end of each."""
    index = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    begin = tl.load(ranges + 2 * index)
    end = tl.load(ranges + 2 * index + 1)
    total = tl.zeros((tile, tile), tl.float32)
    for first in range(begin, end, tile):
        rows = first + tl.arange(0, tile)[:, None]
        mask = (rows < end) & (columns < width)[None, :]
        total += tl.load(inputs + rows.to(tl.int64) * stride + columns[None, :], mask, other=0.0)
    mean = tl.sum(total, 0) / (end - begin).to(tl.float32)
    tl.store(output + index * width + columns, mean, mask=columns < width)
