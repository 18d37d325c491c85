# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Paged attention over splits of the cache that start at fixed, absolute positions.

Each split has a softmax of its own, and splits are folded together from first to last. A large
step folds as it goes. A small one shares the splits among programs, and `merge` folds them with
the same arithmetic. Both use one compiled `attend`, and masked positions add exactly nothing.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.rope import PAGE

SPLIT = tl.constexpr(256)
# A span is consecutive tokens of one sequence: first row, count, first position, block table.
SPAN_FIELDS = tl.constexpr(4)
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _fold(peak, mass, total, next_peak, next_mass, next_total):
    highest = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    mass = tl.fma(mass, old, next_mass * new)
    return highest, mass, tl.fma(total, old[:, None], next_total * new[:, None])


@triton.jit
def _nothing(rows: tl.constexpr, tile: tl.constexpr):
    peak = tl.full((rows,), _LOWEST, tl.float32)
    return peak, tl.zeros((rows,), tl.float32), tl.zeros((rows, tile), tl.float32)


@triton.jit(do_not_specialize=["window"])
def attend(
    queries,
    keys,
    values,
    spans,
    tables,
    output,
    partial_totals,
    partial_scales,
    window,
    scale,
    splits: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    tile_q: tl.constexpr,
    tile_kv: tl.constexpr,
):
    span, kv_head = spans + tl.program_id(0) * SPAN_FIELDS, tl.program_id(1)
    count, start, table = tl.load(span + 1), tl.load(span + 2), tables + tl.load(span + 3)
    lane, dimension = tl.arange(0, tile_q), tl.arange(0, tile)[None, :]
    token = lane // group
    present, position = token < count, (start + token)[:, None]
    head = ((tl.load(span) + token).to(tl.int64) * kv_heads + kv_head) * group + lane % group
    at, mask = head[:, None] * size + dimension, present[:, None] & (dimension < size)
    query = tl.load(queries + at, mask=mask, other=0.0)

    begin, end = tl.maximum(start - window + 1, 0) // tile_kv * tile_kv, start + count
    sharers = tl.num_programs(2)
    all_peak, all_mass, all_total = _nothing(tile_q, tile)
    for split in range(begin // SPLIT + tl.program_id(2), (end + SPLIT - 1) // SPLIT, sharers):
        peak, mass, total = _nothing(tile_q, tile)
        stop = tl.minimum(split * SPLIT + SPLIT, end)
        for first in range(tl.maximum(split * SPLIT, begin), stop, tile_kv):
            seen = first + tl.arange(0, tile_kv)
            block = tl.load(table + seen // PAGE, mask=seen < end, other=0).to(tl.int64)
            cached = (((block * kv_heads + kv_head) * PAGE + seen % PAGE) * size)[:, None]
            written = (seen < end)[:, None] & (dimension < size)
            key = tl.load(keys + cached + dimension, mask=written, other=0.0)
            value = tl.load(values + cached + dimension, mask=written, other=0.0)
            visible = (seen[None, :] <= position) & (seen[None, :] > position - window)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            scores = tl.where(visible, scores, float("-inf"))
            highest = tl.maximum(peak, tl.max(scores, 1))
            weights, old = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
            peak, mass = highest, mass * old + tl.sum(weights, 1)
            total *= old[:, None]
            total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
        if sharers > 1:
            entry = head * splits + split
            tl.store(partial_scales + 2 * entry, peak, mask=present)
            tl.store(partial_scales + 2 * entry + 1, mass, mask=present)
            tl.store(partial_totals + entry[:, None] * size + dimension, total, mask=mask)
        else:
            all_peak, all_mass, all_total = _fold(all_peak, all_mass, all_total, peak, mass, total)
    if sharers == 1:
        tl.store(output + at, tl.div_rn(all_total, all_mass[:, None]), mask=mask)


@triton.jit(do_not_specialize=["window"])
def merge(
    partial_totals,
    partial_scales,
    positions,
    output,
    window,
    splits: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    head_tile: tl.constexpr,
):
    row, lane = tl.program_id(0), tl.program_id(1) * head_tile + tl.arange(0, head_tile)
    position, dimension = tl.load(positions + row), tl.arange(0, tile)[None, :]
    head, present = row.to(tl.int64) * heads + lane, lane < heads
    mask = present[:, None] & (dimension < size)
    peak, mass, total = _nothing(head_tile, tile)
    for split in range(tl.maximum(position - window + 1, 0) // SPLIT, position // SPLIT + 1):
        entry = head * splits + split
        peak, mass, total = _fold(
            peak,
            mass,
            total,
            tl.load(partial_scales + 2 * entry, mask=present, other=0.0),
            tl.load(partial_scales + 2 * entry + 1, mask=present, other=1.0),
            tl.load(partial_totals + entry[:, None] * size + dimension, mask=mask, other=0.0),
        )
    tl.store(output + head[:, None] * size + dimension, tl.div_rn(total, mass[:, None]), mask=mask)
