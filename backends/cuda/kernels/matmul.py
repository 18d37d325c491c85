# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Matrix products. Each output is one float32 chain over K, in tiles of a fixed length."""

import triton
import triton.language as tl

from backends.cuda.kernels.formats import load_tile

TILE_K = tl.constexpr(64)


@triton.jit
def _product(input_rows, present, weight_rows, width: tl.constexpr, layout: tl.constexpr):
    total = tl.zeros((input_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, width, TILE_K):
        columns = start + tl.arange(0, TILE_K)[None, :]
        mask = present[:, None] & (columns < width)
        inputs = tl.load(input_rows[:, None] + columns, mask=mask, other=0.0)
        weights = load_tile(weight_rows, start, width, TILE_K, layout).to(inputs.dtype)
        total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["count"])
def matmul(
    inputs,
    weights,
    bias,
    residual,
    output,
    count,
    outputs: tl.constexpr,
    width: tl.constexpr,
    stride: tl.constexpr,
    layout: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
):
    rows = (tl.program_id(0) * tile_m + tl.arange(0, tile_m)).to(tl.int64)
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    # Columns past the end repeat the last one, and are not stored.
    readable = tl.minimum(columns, outputs - 1).to(tl.int64)
    total = _product(
        inputs + rows * width, rows < count, weights + readable * stride, width, layout
    )
    at = rows[:, None] * outputs + columns[None, :]
    mask = (rows < count)[:, None] & (columns < outputs)[None, :]
    if bias is not None:
        total += tl.load(bias + readable)[None, :]
    if residual is not None:
        total += tl.load(residual + at, mask=mask, other=0.0)
    tl.store(output + at, total, mask=mask)


@triton.jit(do_not_specialize=["capacity"])
def grouped_matmul(
    inputs,
    weights,
    members,
    counts,
    output,
    capacity,
    copies: tl.constexpr,
    outputs: tl.constexpr,
    width: tl.constexpr,
    stride: tl.constexpr,
    layout: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
):
    """Each expert multiplies its members: output row `i` comes from input row `i // copies`."""
    expert = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * tile_n + tl.arange(0, tile_n)
    weight_rows = weights + (expert * outputs + tl.minimum(columns, outputs - 1)) * stride
    count = tl.load(counts + expert)
    for first in range(0, count, tile_m):
        places = first + tl.arange(0, tile_m)
        present = places < count
        rows = tl.load(members + expert * capacity + places, mask=present, other=0).to(tl.int64)
        total = _product(inputs + rows // copies * width, present, weight_rows, width, layout)
        mask = present[:, None] & (columns < outputs)[None, :]
        tl.store(output + rows[:, None] * outputs + columns[None, :], total, mask=mask)
