# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Attention to the runs of positions that an indexer picks: its keys, its choice, and the rest.

An indexer's keys are [block, run in the block, dimension]. A row that only pads the step has no
block table, picks nothing and gets zeros.
"""

import triton
import triton.language as tl

from backends.cuda.kernels.attention import _empty_result
from backends.cuda.kernels.rope import PAGE, _rotated


@triton.jit
def write_keys(
    queries,
    keys,
    angles,
    positions,
    table_of_row,
    tables,
    output,
    cached,
    query_stride: tl.constexpr,
    key_stride: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    pairs: tl.constexpr,
    run: tl.constexpr,
    head_tile: tl.constexpr,
    tile: tl.constexpr,
):
    """Rotate a row's queries, and cache the key of the run that it ends, if any."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row).to(tl.int64)
    dimension = tl.arange(0, tile)[None, :]
    head = tl.arange(0, head_tile)[:, None]
    mask = (head < heads) & (dimension < head_dim)
    source = queries + row * query_stride + head * head_dim
    query = _rotated(
        source, mask, None, angles + position * 2 * pairs, 0.0, head_dim, pairs, 0, tile
    )
    tl.store(output + (row * heads + head) * head_dim + dimension, query, mask=mask)

    table = tl.load(table_of_row + row)
    if (table >= 0) & ((position + 1) % run == 0):
        is_inside = dimension < head_dim
        first_angles = angles + (position + 1 - run) * 2 * pairs
        own = keys + row * key_stride
        key = _rotated(own, is_inside, None, first_angles, 0.0, head_dim, pairs, 0, tile)
        block = tl.load(tables + table + position // PAGE).to(tl.int64)
        tl.store(
            cached + (block * PAGE + position % PAGE) // run * head_dim + dimension, key, is_inside
        )


@triton.jit
def _count_from(scores, runs, least, tile: tl.constexpr):
    """Count the scores that are at least `least`."""
    count = 0
    for first in range(0, runs, tile):
        number = first + tl.arange(0, tile)
        count += tl.sum((tl.load(scores + number, number < runs, other=-1) >= least).to(tl.int32))
    return count


@triton.jit
def _choose(scores, runs, picks, count: tl.constexpr, tile: tl.constexpr):
    """List the `count` best of more runs, in order. Scores are the bits of floats that are >= 0."""
    # Bit by bit, the highest score that at least `count` reach.
    threshold = 0
    for step in range(31):
        higher = threshold | (1 << (30 - step))
        threshold = tl.where(_count_from(scores, runs, higher, tile) >= count, higher, threshold)
    ties_left = count - _count_from(scores, runs, threshold + 1, tile)
    listed = 0
    for first in range(0, runs, tile):
        number = first + tl.arange(0, tile)
        score = tl.load(scores + number, number < runs, other=-1)
        ties = (score == threshold).to(tl.int32)
        is_picked = (score > threshold) | (ties == 1) & (tl.cumsum(ties, 0) <= ties_left)
        picked = is_picked.to(tl.int32)
        tl.store(picks + listed + tl.cumsum(picked, 0) - 1, number.to(tl.float32), is_picked)
        listed += tl.sum(picked)
        ties_left -= tl.sum(ties)


@triton.jit(do_not_specialize=["rows"])
def pick_runs(
    queries,
    cached,
    positions,
    table_of_row,
    tables,
    scratch,
    output,
    rows,
    most_runs: tl.constexpr,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    run: tl.constexpr,
    count: tl.constexpr,
    tile: tl.constexpr,
    run_tile: tl.constexpr,
    list_tile: tl.constexpr,
):
    """Write each row's picks. A program has `most_runs` scores of the scratch memory."""
    scores = scratch + tl.program_id(0).to(tl.int64) * most_runs
    dimension = tl.arange(0, tile)[None, :]
    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        table = tl.load(table_of_row + row)
        runs = tl.where(table < 0, 0, (tl.load(positions + row) + 1) // run)
        picks = output + row * count
        if runs <= count:
            for first in range(0, count, list_tile):
                place = first + tl.arange(0, list_tile)
                tl.store(
                    picks + place, tl.where(place < runs, place, -1).to(tl.float32), place < count
                )
        else:
            for first in range(0, runs, run_tile):
                number = first + tl.arange(0, run_tile)
                start = tl.minimum(number, runs - 1) * run
                block = tl.load(tables + table + start // PAGE).to(tl.int64)
                at = ((block * PAGE + start % PAGE) // run * head_dim)[:, None] + dimension
                keys = tl.load(cached + at, dimension < head_dim, other=0.0)
                total = tl.zeros((run_tile,), tl.float32)
                for head in range(heads):
                    own = queries + (row * heads + head) * head_dim + dimension
                    product = tl.sum(keys * tl.load(own, dimension < head_dim, other=0.0), 1)
                    total += tl.where(product > 0, product, 0.0)
                tl.store(scores + number, total.to(tl.int32, bitcast=True), number < runs)
            tl.debug_barrier()
            _choose(scores, runs, picks, count, list_tile)
            tl.debug_barrier()


@triton.jit
def attend_to_picks(
    queries,
    keys,
    values,
    picks,
    positions,
    table_of_row,
    tables,
    output,
    scale,
    run: tl.constexpr,
    count: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    tile: tl.constexpr,
    tile_q: tl.constexpr,
    tile_kv: tl.constexpr,
):
    """Take one row's queries for one KV head over its picks, and then over its unfinished run."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    lane = tl.arange(0, tile_q)[:, None]
    dimension = tl.arange(0, tile)[None, :]
    own = ((row * kv_heads + kv_head) * group + lane) * head_dim + dimension
    is_own = (lane < group) & (dimension < head_dim)
    query = tl.load(queries + own, is_own, other=0.0)
    position = tl.load(positions + row)
    table = tl.load(table_of_row + row)

    peak, mass, total = _empty_result(tile_q, tile)
    for first in range(0, (count + 1) * run, tile_kv):
        entry = first + tl.arange(0, tile_kv)
        place = entry // run
        picked = tl.load(picks + row * count + place, place < count, other=-1.0).to(tl.int32)
        number = tl.where(place == count, (position + 1) // run, picked)
        seen = number * run + entry % run
        is_seen = (number >= 0) & (seen <= position) & (table >= 0)
        block = tl.load(tables + table + seen // PAGE, is_seen, other=0).to(tl.int64)
        at = (((block * kv_heads + kv_head) * PAGE + seen % PAGE) * head_dim)[:, None] + dimension
        mask = is_seen[:, None] & (dimension < head_dim)
        key = tl.load(keys + at, mask, other=0.0)
        value = tl.load(values + at, mask, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        highest = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - highest[:, None])
        old = tl.exp2(peak - highest)
        peak = highest
        mass = mass * old + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * old[:, None], input_precision="ieee")
    tl.store(output + own, tl.div_rn(total, tl.where(mass == 0, 1.0, mass)[:, None]), is_own)
