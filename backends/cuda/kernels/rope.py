# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Before attention, in one launch: QK norm, rotary positions and the write to the cache.

A layer's keys and values are each [block, KV head, position in the block, dimension]. The cache
holds only finite numbers, so that a weight of zero on a position adds exactly nothing.
"""

import triton
import triton.language as tl

PAGE = tl.constexpr(16)


@triton.jit
def _rotated(heads, mask, weight, table, place, epsilon, size: tl.constexpr, tile: tl.constexpr):
    dimension = tl.arange(0, tile)[None, :]
    inside, first_half = dimension < size, dimension < size // 2
    partner = tl.where(first_half, dimension + size // 2, dimension - size // 2)
    own = tl.load(heads + dimension, mask=mask, other=0.0)
    other = tl.load(heads + partner, mask=mask, other=0.0)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / size + epsilon)[:, None]
        own *= factor * tl.load(weight + dimension, mask=inside, other=0.0)
        other *= factor * tl.load(weight + partner, mask=inside, other=0.0)
    if table is not None:
        angles = table + place * size + dimension % (size // 2)
        cos, sin = tl.load(angles), tl.load(angles + size // 2)
        own = own * cos + tl.where(first_half, -other, other) * sin
    return own


@triton.jit
def _finite(values, largest: tl.constexpr):
    return tl.where(values == values, tl.minimum(tl.maximum(values, -largest), largest), 0.0)


@triton.jit
def rotate_and_cache(
    qkv,
    query_norm,
    key_norm,
    angle_table,
    angle_rows,
    slots,
    queries,
    keys,
    values,
    epsilon,
    largest: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    head_tile: tl.constexpr,
    kv_tile: tl.constexpr,
    tile: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    source = qkv + row * ((heads + 2 * kv_heads) * size)
    place = tl.load(angle_rows + row).to(tl.int64)
    dimension = tl.arange(0, tile)[None, :]

    head = tl.arange(0, head_tile)[:, None]
    mask = (head < heads) & (dimension < size)
    query = _rotated(
        source + head * size, mask, query_norm, angle_table, place, epsilon, size, tile
    )
    tl.store(queries + (row * heads + head) * size + dimension, query, mask=mask)

    kv_head = tl.arange(0, kv_tile)[:, None]
    kv_mask = (kv_head < kv_heads) & (dimension < size)
    key_source = source + (heads + kv_head) * size
    key = _rotated(key_source, kv_mask, key_norm, angle_table, place, epsilon, size, tile)
    value = tl.load(key_source + kv_heads * size + dimension, mask=kv_mask, other=0.0)
    slot = tl.load(slots + row).to(tl.int64)
    at = ((slot // PAGE * kv_heads + kv_head) * PAGE + slot % PAGE) * size + dimension
    tl.store(keys + at, _finite(key, largest), mask=kv_mask)
    tl.store(values + at, _finite(value, largest), mask=kv_mask)
