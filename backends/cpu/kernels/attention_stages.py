"""The three stages of attention for one tile of queries: scores, softmax, and mixing values.

Positions that a query may not see get a weight of exactly zero, so its neighbours cannot move it.
"""

from __future__ import annotations

import math

from backends.cpu.kernels.jit import Variant, microkernel
from backends.cpu.kernels.pages import pages_of
from backends.cpu.kernels.vector import (
    F32,
    I32,
    I64,
    ROW_LANES,
    Emitter,
    Float,
    Int,
    Pointer,
    Variable,
)
from backends.cpu.kernels.workspace import PAGE_SCORE_BYTES, PageRange, Workspace
from scheduler.config import BLOCK_SIZE


def mixed_at_once(variant: Variant) -> int:
    """Return how many dimensions of values are mixed in one pass over the pages."""
    return min(variant.isa.attention_vectors * ROW_LANES, variant.mixed_dims or variant.head_dim)


@microkernel
def score_pages(
    e: Emitter,
    variant: Variant,
    count: Int,
    queries: Pointer,
    workspace: Pointer,
    stride: Int,
    cache: Pointer,
    table: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
    tiles: Int,
) -> None:
    """Write the scores of `count` queries against some pages into the workspace."""
    # A lone tile is bound by memory, so it prefetches the values too. This is 1 or 0.
    is_lone = (tiles.match(2) - tiles).at_least(0)
    page_format = pages_of(variant.head_dim, variant.cache_bits)
    pages_at_once = e.isa.attention_vectors
    space = Workspace(workspace, stride)
    page_range = PageRange(cache, table, block_stride, first_page, end_page)
    for rows in e.cases(count, e.isa.attention_rows):
        heads = [queries + offset for offset in space.offsets(rows)]
        with e.loop(first_page, end_page, pages_at_once) as first:
            # Pages are scattered, which the hardware prefetcher cannot follow.
            pages = [page_range.page(first + index) for index in range(2 * pages_at_once)]
            scored = page_format.score(heads, pages[:pages_at_once], pages[pages_at_once:], is_lone)
            for query, row in enumerate(scored):
                for index, scores in enumerate(row):
                    space.scores(query, first + index).store(scores)


@microkernel
def softmax_weights(
    e: Emitter,
    variant: Variant,
    scores: Pointer,
    cache: Pointer,
    table: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
    oldest: Int,
    newest: Int,
    sink: Float,
) -> Float:
    """Replace scores by unnormalised weights, and return the factor that normalises them."""
    # Only the pages at the two ends can have positions that the query does not see.
    edges = ((first_page, oldest / BLOCK_SIZE + 1), (newest / BLOCK_SIZE, end_page))
    for start, stop in edges:
        with e.loop(start, stop) as page:
            positions = e.lane_numbers() + (page * BLOCK_SIZE).convert("trunc", I32)
            after = positions.compare(">=", oldest.convert("trunc", I32))
            visible = after & positions.compare("<=", newest.convert("trunc", I32))
            address = scores + page * PAGE_SCORE_BYTES
            address.store(address.load(F32, ROW_LANES).where(visible, -math.inf))
    peaks = Variable(sink.splat(ROW_LANES))
    total = Variable(e.floats(0.0))
    with e.loop(first_page, end_page) as page:
        peaks.set((scores + page * PAGE_SCORE_BYTES).load(F32, ROW_LANES).at_least(peaks.get()))
    peak = peaks.get().largest()
    with e.loop(first_page, end_page) as page:
        address = scores + page * PAGE_SCORE_BYTES
        weights = (address.load(F32, ROW_LANES) - peak).exp()
        address.store(weights)
        total.set(total.get() + weights)
    page_range = PageRange(cache, table, block_stride, first_page, end_page)
    pages_of(variant.head_dim, variant.cache_bits).prepare_weights(scores, page_range)
    return peak.match(1.0) / (total.get().total() + (sink - peak).exp())


@microkernel
def mix_values(
    e: Emitter,
    variant: Variant,
    count: Int,
    output: Pointer,
    workspace: Pointer,
    stride: Int,
    cache: Pointer,
    table: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
    first_dimension: Int,
    end_dimension: Int,
    resumes: Int,
    finishes: Int,
) -> None:
    """Add up some pages' values by their weights, for some dimensions of `count` queries.

    Between two runs of pages the output holds the sums so far. The last run normalises them.
    """
    page_format = pages_of(variant.head_dim, variant.cache_bits)
    at_once = mixed_at_once(variant)
    space = Workspace(workspace, stride)
    page_range = PageRange(cache, table, block_stride, first_page, end_page)
    rest = variant.head_dim % at_once
    whole_passes = variant.head_dim - rest

    def mix(rows: int, first: Int, dimensions: int) -> None:
        targets = [output + offset + first * 4 for offset in space.offsets(rows)]
        sums = [
            target.load(F32, dimensions).where(resumes.compare("!=", 0), 0.0) for target in targets
        ]
        mixed = page_format.mix(space, page_range, sums, first)
        for query, offset in enumerate(space.offsets(rows)):
            factor = space.factor(query).where(finishes.compare("!=", 0), 1.0)
            (output + offset + first * 4).store(mixed[query] * factor)

    for rows in e.cases(count, e.isa.attention_rows):
        if whole_passes:
            with e.loop(first_dimension, end_dimension.at_most(whole_passes), at_once) as first:
                mix(rows, first, at_once)
        if rest:
            with e.when(end_dimension.compare(">", first_dimension.at_least(whole_passes))):
                mix(rows, e.constant(I64, whole_passes), rest)
