# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Paged attention over splits of the cache that start at fixed, absolute positions.

Each split has a softmax of its own, and splits are folded together from first to last. `attend`
goes through a list of work items, and leaves a partial result for each. A span's first item may
have several splits, and each later one has one. So `merge` goes on with the very same chain of
folds, however the work was cut. Masked positions add exactly nothing.

A partial result is a peak score, the mass of the weights under it, and their total of values.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.rope import PAGE

SPLIT = tl.constexpr(256)
# A work item is a span of one sequence's tokens, the positions from BEGIN to END that they
# attend to, and the entries that their results go to.
ROW, TOKENS, POSITION, TABLE, BEGIN, END, ENTRY, ENTRY_STEP = (tl.constexpr(at) for at in range(8))
ITEM_FIELDS = tl.constexpr(8)
_LOWEST = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _fold(peak, mass, total, next_peak, next_mass, next_total):
    """Join two partial results into one."""
    highest = tl.maximum(peak, next_peak)
    old = tl.exp2(peak - highest)
    new = tl.exp2(next_peak - highest)
    mass = tl.fma(mass, old, next_mass * new)
    return highest, mass, tl.fma(total, old[:, None], next_total * new[:, None])


@triton.jit
def _empty_result(rows: tl.constexpr, tile: tl.constexpr):
    """Return the partial result of no positions."""
    peak = tl.full((rows,), _LOWEST, tl.float32)
    return peak, tl.zeros((rows,), tl.float32), tl.zeros((rows, tile), tl.float32)


@triton.jit
def _load_heads(heads, dimension, head_dim: tl.constexpr):
    if dimension.shape[1] == head_dim:
        loaded = tl.load(heads + dimension)
    else:
        loaded = tl.load(heads + dimension, mask=dimension < head_dim, other=0.0)
    return loaded


@triton.jit
def _adjusted(scores, distance, head, present, bias, cap: tl.constexpr, reach: tl.constexpr):
    """Apply any cap and any bias to scores in base 2. `distance` is back from the query."""
    if cap is not None:
        scores = cap * _LOG2_E * (2 * tl.sigmoid(scores * (2 / (cap * _LOG2_E))) - 1)
    if bias is not None:
        at = (
            head[:, None] * (2 * reach + 1)
            + reach
            - tl.minimum(tl.maximum(distance, -reach), reach)
        )
        scores += tl.load(bias + at, present[:, None], other=0.0) * _LOG2_E
    return scores


@triton.jit(do_not_specialize=["window"])
def attend(
    queries,
    keys,
    values,
    plan,
    tables,
    partial_totals,
    partial_scales,
    bias,
    run_lasts,
    window,
    scale,
    causal: tl.constexpr,
    cap: tl.constexpr,
    reach: tl.constexpr,
    lead: tl.constexpr,
    lead_tile: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    tile: tl.constexpr,
    tile_q: tl.constexpr,
    tile_kv: tl.constexpr,
):
    """Compute the partial results of all work items. A task is one item and one KV head.

    `plan` has the number of items, and where among the `tables` they start. With `run_lasts`, each
    row sees as far ahead as the position that it has there.

    In latent attention there are no `values`. Queries and keys have `lead` dimensions before
    their `head_dim`, and all `kv_heads` stand for the one key that the cache has.
    """
    tasks = tl.load(plan) * kv_heads
    items = tables + tl.load(plan + 1)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        item = items + task // kv_heads * ITEM_FIELDS
        kv_head = task % kv_heads
        lane = tl.arange(0, tile_q)
        dimension = tl.arange(0, tile)[None, :]
        token = lane // group
        head = kv_head * group + lane % group
        present = token < tl.load(item + TOKENS)
        row = tl.load(item + ROW).to(tl.int64) + token
        own = queries + (row * (kv_heads * group) + head)[:, None] * (lead + head_dim)
        query = tl.load(
            own + lead + dimension, present[:, None] & (dimension < head_dim), other=0.0
        )
        if values is None:
            leading = tl.arange(0, lead_tile)[None, :]
            lead_query = tl.load(own + leading, present[:, None] & (leading < lead), other=0.0)
        position = tl.load(item + POSITION) + token
        if run_lasts is not None:
            run_last = tl.load(run_lasts + row, present, other=0)
        table = tables + tl.load(item + TABLE)
        begin = tl.load(item + BEGIN)
        end = tl.load(item + END)

        all_peak, all_mass, all_total = _empty_result(tile_q, tile)
        for split in range(begin // SPLIT * SPLIT, end, SPLIT):
            peak, mass, total = _empty_result(tile_q, tile)
            stop = tl.minimum(split + SPLIT, end)
            for first in range(tl.maximum(split, begin) // tile_kv, (stop - 1) // tile_kv + 1):
                key_positions = first * tile_kv + tl.arange(0, tile_kv)
                # A position that is not this item's has no weight, but must be finite.
                read = tl.minimum(tl.maximum(key_positions, begin), end - 1).to(tl.uint32)
                block = tl.load(table + read // PAGE).to(tl.int64)
                page = block if values is None else block * kv_heads + kv_head
                cached = ((page * PAGE + read % PAGE) * (lead + head_dim))[:, None]
                key = _load_heads(keys + cached + lead, dimension, head_dim)
                value = key if values is None else _load_heads(values + cached, dimension, head_dim)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee")
                if values is None:
                    lead_key = _load_heads(keys + cached, leading, lead)
                    scores = tl.dot(lead_query, tl.trans(lead_key), scores, input_precision="ieee")
                distance = position[:, None] - key_positions[None, :]
                scores = _adjusted(scores * scale, distance, head, present, bias, cap, reach)
                if run_lasts is not None:
                    is_seen = (distance < window) & (key_positions[None, :] <= run_last[:, None])
                elif causal:
                    # Later positions become very distant ones.
                    is_seen = distance.to(tl.uint32, bitcast=True) < window.to(tl.uint32)
                else:
                    is_seen = (tl.abs(distance) < window) & (key_positions < end)[None, :]
                scores = tl.where(is_seen, scores, float("-inf"))
                highest = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - highest[:, None])
                old = tl.exp2(peak - highest)
                peak = highest
                mass = mass * old + tl.sum(weights, 1)
                total *= old[:, None]
                total = tl.dot(weights.to(value.dtype), value, total, input_precision="ieee")
            all_peak, all_mass, all_total = _fold(all_peak, all_mass, all_total, peak, mass, total)

        entry = tl.load(item + ENTRY).to(tl.int64) + token * tl.load(item + ENTRY_STEP)
        entry = entry * (kv_heads * group) + head
        tl.store(partial_scales + 2 * entry, all_peak, mask=present)
        tl.store(partial_scales + 2 * entry + 1, all_mass, mask=present)
        mask = present[:, None] & (dimension < head_dim)
        tl.store(partial_totals + entry[:, None] * head_dim + dimension, all_total, mask=mask)


@triton.jit
def merge(
    partial_totals,
    partial_scales,
    entry_ends,
    sinks,
    output,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    tile: tl.constexpr,
    head_tile: tl.constexpr,
):
    """Fold each row's entries into its result. They start where the previous row's end."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * head_tile + tl.arange(0, head_tile)
    dimension = tl.arange(0, tile)[None, :]
    present = head < heads
    mask = present[:, None] & (dimension < head_dim)
    begin = tl.load(entry_ends + row)
    peak, mass, total = _empty_result(head_tile, tile)
    # In stages, so that the loads do not wait for each other.
    for index in tl.range(begin, tl.load(entry_ends + row + 1), num_stages=8):
        entry = tl.cast(index, tl.int64) * heads + head
        peak, mass, total = _fold(
            peak,
            mass,
            total,
            tl.load(partial_scales + 2 * entry, mask=present, other=0.0),
            tl.load(partial_scales + 2 * entry + 1, mask=present, other=0.0),
            tl.load(partial_totals + entry[:, None] * head_dim + dimension, mask=mask, other=0.0),
        )
    if sinks is not None:
        sink = tl.load(sinks + head, mask=present, other=0.0) * _LOG2_E
        peak, mass, total = _fold(peak, mass, total, sink, 1.0, tl.zeros_like(total))
    # A row that only pads the step has no mass.
    result = tl.div_rn(total, tl.where(mass == 0, 1.0, mass)[:, None])
    tl.store(output + (row * heads + head)[:, None] * head_dim + dimension, result, mask=mask)
