# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Paged attention over splits of the cache that start at fixed, absolute positions.

Each split has a softmax of its own, and splits are folded together from first to last. `attend`
works through a list of shares, and leaves a partial result for each. A span's first share may have
several splits, and each later one has one. So `merge` goes on with the very same chain of folds,
however the work was shared out. Masked positions add exactly nothing.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.rope import PAGE

SPLIT = tl.constexpr(256)
# A share is a span of one sequence's tokens, the positions from BEGIN to END that they attend to,
# and the entries that their results go to.
ROW, TOKENS, POSITION, TABLE, BEGIN, END, ENTRY, ENTRY_STEP = (tl.constexpr(at) for at in range(8))
SHARE_FIELDS = tl.constexpr(8)
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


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


@triton.jit
def _load_heads(heads, dimension, size: tl.constexpr):
    if dimension.shape[1] == size:
        loaded = tl.load(heads + dimension)
    else:
        loaded = tl.load(heads + dimension, mask=dimension < size, other=0.0)
    return loaded


@triton.jit(do_not_specialize=["window"])
def attend(
    queries,
    keys,
    values,
    plan,
    tables,
    partial_totals,
    partial_scales,
    window,
    scale,
    causal: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    tile_q: tl.constexpr,
    tile_kv: tl.constexpr,
):
    """`plan` has the number of shares, and where among the `tables` they start.
    A task is one share and one KV head."""
    tasks, shares = tl.load(plan) * kv_heads, tables + tl.load(plan + 1)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        share, kv_head = shares + task // kv_heads * SHARE_FIELDS, task % kv_heads
        lane, dimension = tl.arange(0, tile_q), tl.arange(0, tile)[None, :]
        token, head = lane // group, kv_head * group + lane % group
        present = token < tl.load(share + TOKENS)
        at = ((tl.load(share + ROW).to(tl.int64) + token) * (kv_heads * group) + head)[
            :, None
        ] * size
        query = tl.load(
            queries + at + dimension, mask=present[:, None] & (dimension < size), other=0.0
        )
        position, table = tl.load(share + POSITION) + token, tables + tl.load(share + TABLE)
        begin, end = tl.load(share + BEGIN), tl.load(share + END)
        last = position if causal else tl.zeros_like(position) + end - 1

        all_peak, all_mass, all_total = _nothing(tile_q, tile)
        for split in range(begin // SPLIT * SPLIT, end, SPLIT):
            peak, mass, total = _nothing(tile_q, tile)
            stop = tl.minimum(split + SPLIT, end)
            for first in range(tl.maximum(split, begin) // tile_kv, (stop - 1) // tile_kv + 1):
                seen = first * tile_kv + tl.arange(0, tile_kv)
                # A position that is not this share's has no weight, but must be finite.
                read = tl.minimum(tl.maximum(seen, begin), end - 1).to(tl.uint32)
                block = tl.load(table + read // PAGE).to(tl.int64)
                cached = (((block * kv_heads + kv_head) * PAGE + read % PAGE) * size)[:, None]
                key = _load_heads(keys + cached, dimension, size)
                value = _load_heads(values + cached, dimension, size)
                # Later positions become very distant ones.
                distance = (last[:, None] - seen[None, :]).to(tl.uint32, bitcast=True)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                scores = tl.where(distance < window.to(tl.uint32), scores, float("-inf"))
                highest = tl.maximum(peak, tl.max(scores, 1))
                weights, old = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
                peak, mass = highest, mass * old + tl.sum(weights, 1)
                total *= old[:, None]
                total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
            all_peak, all_mass, all_total = _fold(all_peak, all_mass, all_total, peak, mass, total)

        entry = tl.load(share + ENTRY).to(tl.int64) + token * tl.load(share + ENTRY_STEP)
        entry = entry * (kv_heads * group) + head
        tl.store(partial_scales + 2 * entry, all_peak, mask=present)
        tl.store(partial_scales + 2 * entry + 1, all_mass, mask=present)
        mask = present[:, None] & (dimension < size)
        tl.store(partial_totals + entry[:, None] * size + dimension, all_total, mask=mask)


@triton.jit
def merge(
    partial_totals,
    partial_scales,
    entry_ends,
    sinks,
    output,
    heads: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
    head_tile: tl.constexpr,
):
    """A row's entries start where those of the row before it end."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)
    dimension, present = tl.arange(0, tile)[None, :], head < heads
    mask, begin = present[:, None] & (dimension < size), tl.load(entry_ends + row)
    peak, mass, total = _nothing(head_tile, tile)
    # In stages, so that the loads do not wait for each other.
    for index in tl.range(begin, tl.load(entry_ends + row + 1), num_stages=8):
        entry = tl.cast(index, tl.int64) * heads + head
        peak, mass, total = _fold(
            peak,
            mass,
            total,
            tl.load(partial_scales + 2 * entry, mask=present, other=0.0),
            tl.load(partial_scales + 2 * entry + 1, mask=present, other=0.0),
            tl.load(partial_totals + entry[:, None] * size + dimension, mask=mask, other=0.0),
        )
    if sinks is not None:
        sink = tl.load(sinks + head, mask=present, other=0.0) * _LOG2_E
        peak, mass, total = _fold(peak, mass, total, sink, 1.0, tl.zeros_like(total))
    # A row that only pads the step has no mass.
    result = tl.div_rn(total, tl.where(mass == 0, 1.0, mass)[:, None])
    tl.store(output + (row * heads + head)[:, None] * size + dimension, result, mask=mask)
