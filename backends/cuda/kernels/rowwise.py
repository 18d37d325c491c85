# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that treat each row alone: embedding, norm and the gated activation."""

import triton
import triton.language as tl

from backends.cuda.kernels.formats import load_tile


@triton.jit
def embed(
    tokens,
    table,
    output,
    width: tl.constexpr,
    stride: tl.constexpr,
    layout: tl.constexpr,
    tile: tl.constexpr,
):
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile
    token = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64)
    values = load_tile(table + token * stride, start, width, tile, layout).to(tl.float32)
    columns = start + tl.arange(0, tile)[None, :]
    tl.store(output + row * width + columns, values, mask=columns < width)


@triton.jit
def norm(inputs, weight, output, epsilon, width: tl.constexpr, tile: tl.constexpr):
    columns = tl.arange(0, tile)
    at, mask = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(inputs + at, mask=mask, other=0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(output + at, values * tl.load(weight + columns, mask=mask, other=0.0), mask=mask)


@triton.jit
def gate(gates, ups, output, width: tl.constexpr, stride: tl.constexpr, tile: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile + tl.arange(0, tile)
    mask = columns < width
    values = tl.load(gates + row * stride + columns, mask=mask, other=0.0)
    up = tl.load(ups + row * stride + columns, mask=mask, other=0.0)
    tl.store(output + row * width + columns, values / (1 + tl.exp(-values)) * up, mask=mask)
