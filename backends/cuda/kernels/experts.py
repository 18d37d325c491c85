# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Mixture of experts. A row's choice number `j` is the expert row `row * per_row + j`."""

import triton
import triton.language as tl

_LARGEST = tl.constexpr(3e38)


@triton.jit
def _in_best_groups(scores, expert, size: tl.constexpr, groups: tl.constexpr, kept: tl.constexpr):
    """Tell which experts are in the groups whose two best scores add up to the most."""
    own_group = expert // size
    totals = tl.zeros_like(scores)
    for group in range(groups):
        members = tl.where(own_group == group, scores, float("-inf"))
        second = tl.max(tl.where(expert == tl.argmax(members, 0), float("-inf"), members))
        totals = tl.where(own_group == group, tl.max(members) + second, totals)
    rank = tl.zeros_like(expert)
    for group in range(groups):
        total = tl.max(tl.where(own_group == group, totals, float("-inf")))
        rank += ((total > totals) | (total == totals) & (group < own_group)).to(tl.int32)
    return rank < kept


@triton.jit
def route(
    logits,
    scales,
    bias,
    choices,
    routing_weights,
    stride: tl.constexpr,
    experts: tl.constexpr,
    per_row: tl.constexpr,
    renormalise: tl.constexpr,
    groups: tl.constexpr,
    kept_groups: tl.constexpr,
    epsilon: tl.constexpr,
    tile: tl.constexpr,
):
    """Pick a row's best experts, in order, and give each its routing weight.

    With a `bias`, the weights are sigmoids. Otherwise they are a softmax.
    """
    row = tl.program_id(0)
    expert = tl.arange(0, tile)
    scores = tl.load(logits + row * stride + expert, mask=expert < experts, other=float("-inf"))
    if bias is None:
        weights = tl.exp(scores - tl.max(scores))
    else:
        weights = tl.sigmoid(scores)
        scores = weights + tl.load(bias + expert, mask=expert < experts, other=0.0)
    # Even a row that is not finite must name distinct, real experts.
    unchosen = tl.where(tl.abs(scores) < _LARGEST, scores, -_LARGEST)
    unchosen = tl.where(expert < experts, unchosen, float("-inf"))
    if kept_groups < groups:
        is_kept = _in_best_groups(unchosen, expert, experts // groups, groups, kept_groups)
        unchosen = tl.where(is_kept, unchosen, float("-inf"))
    place = tl.full((tile,), per_row, tl.int32)
    for index in range(per_row):
        is_best = expert == tl.argmax(unchosen, 0)
        place = tl.where(is_best, index, place)
        unchosen = tl.where(is_best, float("-inf"), unchosen)
    chosen = place < per_row
    if renormalise:
        weights = tl.where(chosen, weights, 0.0)
    if renormalise or bias is None:
        weights /= tl.sum(weights) + epsilon
    if scales is not None:
        weights *= tl.load(scales + expert, mask=chosen, other=0.0)
    tl.store(choices + row * per_row + place, expert, mask=chosen)
    tl.store(routing_weights + row * per_row + place, weights, mask=chosen)


@triton.jit(do_not_specialize=["rows"])
def gather_members(choices, members, counts, rows, per_row: tl.constexpr, tile: tl.constexpr):
    """List each expert's rows, in [expert, at most `rows`]."""
    expert = tl.program_id(0)
    count = 0
    for first in range(0, rows * per_row, tile):
        index = first + tl.arange(0, tile)
        is_member = tl.load(choices + index, mask=index < rows * per_row, other=-1) == expert
        places = count + tl.cumsum(is_member.to(tl.int32), 0) - 1
        tl.store(members + expert * rows + places, index, mask=is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def combine(
    expert_rows,
    routing_weights,
    residual,
    output,
    per_row: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
):
    """Add a row's experts, in the order of the router's ranking."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    mask = columns < width
    total = tl.zeros((tile,), tl.float32)
    for index in range(per_row):
        source = row * per_row + index
        values = tl.load(expert_rows + source * width + columns, mask=mask, other=0.0)
        total += values * tl.load(routing_weights + source)
    if residual is not None:
        total += tl.load(residual + row * width + columns, mask=mask, other=0.0)
    tl.store(output + row * width + columns, total, mask=mask)
