# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""An encoder's attention, in which every row sees all rows or its window, and nothing is cached."""

import triton
import triton.language as tl

from backends.cuda.kernels.rope import _finite, _rotated


@triton.jit
def prepare_heads(
    inputs,
    angles,
    output,
    largest: tl.constexpr,
    stride: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    head_tile: tl.constexpr,
    tile: tl.constexpr,
):
    """Rotate a row's heads if there are `angles`, and store them in the compute type."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, head_tile)[:, None]
    dimension = tl.arange(0, tile)[None, :]
    mask = (head < heads) & (dimension < head_dim)
    row_angles = None
    if angles is not None:
        row_angles = angles + row * head_dim
    source = inputs + row * stride + head * head_dim
    values = _rotated(source, mask, None, row_angles, 0.0, head_dim, head_dim // 2, 0, tile)
    target = output + (row * heads + head) * head_dim + dimension
    tl.store(target, _finite(values, largest), mask=mask)


@triton.jit(do_not_specialize=["count"])
def attend_to_all(
    queries,
    keys,
    values,
    windows,
    output,
    count,
    scale,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    tile: tl.constexpr,
    tile_q: tl.constexpr,
    tile_kv: tl.constexpr,
):
    """Take a tile of one head's queries over their keys, with a running softmax in base 2."""
    head = tl.program_id(1)
    dimension = tl.arange(0, tile)[None, :]
    query_rows = tl.program_id(0) * tile_q + tl.arange(0, tile_q)[:, None]
    query_offsets = (query_rows.to(tl.int64) * heads + head) * head_dim + dimension
    query_mask = (query_rows < count) & (dimension < head_dim)
    query = tl.load(queries + query_offsets, mask=query_mask, other=0.0)

    begin = 0
    end = count
    if windows is not None:
        bounds = windows + 2 * tl.minimum(query_rows, count - 1)
        earliest = tl.load(bounds)
        last = tl.load(bounds + 1)
        begin = tl.maximum(tl.min(earliest), 0) // tile_kv * tile_kv
        end = tl.minimum(tl.max(last) + 1, count)

    # Finite, since a query may see none of a tile's keys.
    peak = tl.full((tile_q,), -1e30, tl.float32)
    mass = tl.zeros((tile_q,), tl.float32)
    total = tl.zeros((tile_q, tile), tl.float32)
    for first in range(begin, end, tile_kv):
        key_rows = first + tl.arange(0, tile_kv)
        is_present = key_rows < count
        offsets = (key_rows[:, None].to(tl.int64) * heads + head) * head_dim + dimension
        mask = is_present[:, None] & (dimension < head_dim)
        key = tl.load(keys + offsets, mask=mask, other=0.0)
        value = tl.load(values + offsets, mask=mask, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        is_seen = is_present[None, :]
        if windows is not None:
            is_seen = is_seen & (earliest <= key_rows[None, :]) & (key_rows[None, :] <= last)
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * rescale + tl.sum(weights, 1)
        total *= rescale[:, None]
        total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
    tl.store(output + query_offsets, tl.div_rn(total, mass[:, None]), mask=query_mask)
