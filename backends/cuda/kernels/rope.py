# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Before attention, in one launch: QK norm, rotary positions and the write to the cache.

A layer's keys and values are each [block, KV head, position in the block, dimension]. The cache
holds only finite numbers, so that a weight of zero on a position adds exactly nothing.
"""

import triton
import triton.language as tl

from scheduler.config import BLOCK_SIZE

PAGE = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _rotated(
    heads,
    mask,
    weight,
    angles,
    epsilon,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    gap: tl.constexpr,
    tile: tl.constexpr,
):
    """Load heads, with any RMS norm and then any rotation applied."""
    dimension = tl.arange(0, tile)[None, :]
    apart = pairs + gap
    is_first = dimension < pairs
    is_second = (dimension >= apart) & (dimension < apart + pairs)
    partner = dimension + tl.where(is_first, apart, tl.where(is_second, -apart, 0))
    own = tl.load(heads + dimension, mask=mask, other=0.0)
    other = tl.load(heads + partner, mask=mask, other=0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / head_dim + epsilon)[:, None]
        own *= factor * tl.load(weight + dimension, mask=dimension < head_dim, other=0.0)
        other *= factor * tl.load(weight + partner, mask=dimension < head_dim, other=0.0)
    if angles is not None:
        at = angles + tl.minimum(dimension, partner)
        turns = is_first | is_second
        cos = tl.load(at, mask=turns, other=1.0)
        sin = tl.load(at + pairs, mask=turns, other=0.0)
        own = own * cos + tl.where(is_first, -other, other) * sin
    return own


@triton.jit
def _finite(values, largest: tl.constexpr):
    """Clamp values to the range of the cache's type, and turn NaN into zero."""
    return tl.where(values == values, tl.minimum(tl.maximum(values, -largest), largest), 0.0)


@triton.jit
def rotate_and_cache(
    queries,
    keys,
    values,
    query_norm,
    key_norm,
    angle_table,
    angle_rows,
    growth,
    positions,
    table_of_row,
    tables,
    output,
    cached_keys,
    cached_values,
    epsilon,
    largest: tl.constexpr,
    query_stride: tl.constexpr,
    key_stride: tl.constexpr,
    value_stride: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    gap: tl.constexpr,
    head_tile: tl.constexpr,
    kv_tile: tl.constexpr,
    tile: tl.constexpr,
):
    """Prepare some of a row's queries. Its first program also caches its keys and values.

    Without `keys`, the cache has them already. A row that only pads the step has no block table.
    """
    row = tl.program_id(0).to(tl.int64)
    dimension = tl.arange(0, tile)[None, :]
    position = tl.load(positions + row)
    angles = None
    if angle_table is not None:
        angles = angle_table + tl.load(angle_rows + row).to(tl.int64) * (2 * pairs)

    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)[:, None]
    mask = (head < heads) & (dimension < head_dim)
    source = queries + row * query_stride + head * head_dim
    query = _rotated(source, mask, query_norm, angles, epsilon, head_dim, pairs, gap, tile)
    if growth is not None:
        query *= tl.load(growth + position)
    tl.store(output + (row * heads + head) * head_dim + dimension, query, mask=mask)

    if keys is not None:
        kv_head = tl.arange(0, kv_tile)[:, None]
        table = tl.load(table_of_row + row)
        kv_mask = (kv_head < kv_heads) & (dimension < head_dim) & (table >= 0)
        kv_mask &= tl.program_id(1) == 0
        key_source = keys + row * key_stride + kv_head * head_dim
        key = _rotated(key_source, kv_mask, key_norm, angles, epsilon, head_dim, pairs, gap, tile)
        block = tl.load(tables + table + position // PAGE, mask=table >= 0, other=0).to(tl.int64)
        at = ((block * kv_heads + kv_head) * PAGE + position % PAGE) * head_dim + dimension
        tl.store(cached_keys + at, _finite(key, largest), mask=kv_mask)
        if values is not None:
            value_source = values + row * value_stride + kv_head * head_dim
            value = tl.load(value_source + dimension, mask=kv_mask, other=0.0)
            tl.store(cached_values + at, _finite(value, largest), mask=kv_mask)
