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
    size: tl.constexpr,
    pairs: tl.constexpr,
    gap: tl.constexpr,
    tile: tl.constexpr,
):
    dimension, apart = tl.arange(0, tile)[None, :], pairs + gap
    is_first, is_second = dimension < pairs, (dimension >= apart) & (dimension < apart + pairs)
    partner = dimension + tl.where(is_first, apart, tl.where(is_second, -apart, 0))
    own = tl.load(heads + dimension, mask=mask, other=0.0)
    other = tl.load(heads + partner, mask=mask, other=0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / size + epsilon)[:, None]
        own *= factor * tl.load(weight + dimension, mask=dimension < size, other=0.0)
        other *= factor * tl.load(weight + partner, mask=dimension < size, other=0.0)
    if angles is not None:
        at, turns = angles + tl.minimum(dimension, partner), is_first | is_second
        cos, sin = tl.load(at, mask=turns, other=1.0), tl.load(at + pairs, mask=turns, other=0.0)
        own = own * cos + tl.where(is_first, -other, other) * sin
    return own


@triton.jit
def _finite(values, largest: tl.constexpr):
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
    size: tl.constexpr,
    pairs: tl.constexpr,
    gap: tl.constexpr,
    head_tile: tl.constexpr,
    kv_tile: tl.constexpr,
    tile: tl.constexpr,
):
    """Without `keys`, the cache has them already. A row that only pads the step has no table."""
    row, dimension = tl.program_id(0).to(tl.int64), tl.arange(0, tile)[None, :]
    position, angles = tl.load(positions + row), None
    if angle_table is not None:
        angles = angle_table + tl.load(angle_rows + row).to(tl.int64) * (2 * pairs)

    head = tl.arange(0, head_tile)[:, None]
    mask, source = (head < heads) & (dimension < size), queries + row * query_stride + head * size
    query = _rotated(source, mask, query_norm, angles, epsilon, size, pairs, gap, tile)
    if growth is not None:
        query *= tl.load(growth + position)
    tl.store(output + (row * heads + head) * size + dimension, query, mask=mask)

    if keys is not None:
        kv_head, table = tl.arange(0, kv_tile)[:, None], tl.load(table_of_row + row)
        kv_mask = (kv_head < kv_heads) & (dimension < size) & (table >= 0)
        key_source = keys + row * key_stride + kv_head * size
        key = _rotated(key_source, kv_mask, key_norm, angles, epsilon, size, pairs, gap, tile)
        value_source = values + row * value_stride + kv_head * size
        value = tl.load(value_source + dimension, mask=kv_mask, other=0.0)
        block = tl.load(tables + table + position // PAGE, mask=table >= 0, other=0).to(tl.int64)
        at = ((block * kv_heads + kv_head) * PAGE + position % PAGE) * size + dimension
        tl.store(cached_keys + at, _finite(key, largest), mask=kv_mask)
        tl.store(cached_values + at, _finite(value, largest), mask=kv_mask)
