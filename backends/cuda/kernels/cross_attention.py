# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Attention to an encoder's rows. A program takes one query, so no sum depends on the batch."""

import triton
import triton.language as tl


@triton.jit
def attend_across(
    queries,
    keys,
    values,
    slots,
    output,
    query_stride: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    length: tl.constexpr,
    tile: tl.constexpr,
    tile_kv: tl.constexpr,
):
    """`keys` and `values` are [slot, head, position, dimension], and `slots` has each row's."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    dimension = tl.arange(0, tile)
    in_head = dimension < head_dim
    query_at = queries + row * query_stride + head * head_dim + dimension
    query = tl.load(query_at, mask=in_head, other=0.0).to(tl.float32)
    start = (tl.load(slots + row).to(tl.int64) * heads + head) * (length * head_dim)

    peak = tl.full((), float("-inf"), tl.float32)
    mass = tl.zeros((), tl.float32)
    total = tl.zeros((tile,), tl.float32)
    for first in range(0, length, tile_kv):
        position = first + tl.arange(0, tile_kv)
        offsets = start + position[:, None] * head_dim + dimension[None, :]
        mask = (position[:, None] < length) & in_head[None, :]
        key = tl.load(keys + offsets, mask=mask, other=0.0).to(tl.float32)
        value = tl.load(values + offsets, mask=mask, other=0.0).to(tl.float32)
        scores = tl.where(position < length, tl.sum(key * query[None, :], 1), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights = tl.exp(scores - new_peak)
        rescale = tl.exp(peak - new_peak)
        peak = new_peak
        mass = mass * rescale + tl.sum(weights)
        total = total * rescale + tl.sum(weights[:, None] * value, 0)
    output_at = output + (row * heads + head) * head_dim + dimension
    tl.store(output_at, total / mass, mask=in_head)
