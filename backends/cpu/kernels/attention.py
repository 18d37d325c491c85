"""Attention from the paged cache, with the same arithmetic for one query and for many.

Positions that a query may not see get a weight of exactly zero, so its neighbours in a tile cannot
move it. A task takes a tile through three stages. Where that would leave threads idle, the stages
run one after another and each is cut where no sum is: by pages, by queries, and by dimensions.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, SPAN_BYTES, Row, Span
from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
from backends.cpu.kernels.memory import float32s, int64s, read, round_up, share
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
from backends.cpu.kernels.workspace import (
    FACTORS_AT,
    PAGE_SCORE_BYTES,
    PAGE_TOKENS,
    SCORES_AT,
    Reach,
    Workspace,
)

SCORE, WEIGH, MIX = 1, 2, 4


def mixed_at_once(variant: Variant) -> int:
    """Dimensions. The variant's form may ask for fewer than the registers hold."""
    return min(variant.isa.attention_vectors * ROW_LANES, int(variant.form or variant.head_dim))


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
) -> None:
    form, together = pages_of(variant.head_dim, variant.cache_bits), e.isa.attention_vectors
    space, reach = (
        Workspace(workspace, stride),
        Reach(cache, table, block_stride, first_page, end_page),
    )
    for rows in e.cases(count, e.isa.attention_rows):
        heads = [queries + offset for offset in space.offsets(rows)]
        with e.loop(first_page, end_page, together) as first:
            # Pages are scattered, which the hardware prefetcher cannot follow.
            pages = [reach.page(first + index) for index in range(2 * together)]
            for query, row in enumerate(form.score(heads, pages[:together], pages[together:])):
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
    for start, stop in ((first_page, oldest / PAGE_TOKENS + 1), (newest / PAGE_TOKENS, end_page)):
        with e.loop(start, stop) as page:
            positions = e.lane_numbers() + (page * PAGE_TOKENS).convert("trunc", I32)
            after = positions.compare(">=", oldest.convert("trunc", I32))
            visible = after & positions.compare("<=", newest.convert("trunc", I32))
            at = scores + page * PAGE_SCORE_BYTES
            at.store(at.load(F32, ROW_LANES).where(visible, -math.inf))
    peaks, total = Variable(sink.splat(ROW_LANES)), Variable(e.floats(0.0))
    with e.loop(first_page, end_page) as page:
        peaks.set((scores + page * PAGE_SCORE_BYTES).load(F32, ROW_LANES).at_least(peaks.get()))
    peak = peaks.get().largest()
    with e.loop(first_page, end_page) as page:
        at = scores + page * PAGE_SCORE_BYTES
        weights = (at.load(F32, ROW_LANES) - peak).exp()
        at.store(weights)
        total.set(total.get() + weights)
    reach = Reach(cache, table, block_stride, first_page, end_page)
    pages_of(variant.head_dim, variant.cache_bits).prepare_weights(scores, reach)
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
) -> None:
    form, at_once = pages_of(variant.head_dim, variant.cache_bits), mixed_at_once(variant)
    space, reach = (
        Workspace(workspace, stride),
        Reach(cache, table, block_stride, first_page, end_page),
    )
    rest = variant.head_dim % at_once
    whole = variant.head_dim - rest

    def mix(rows: int, first: Int, dimensions: int) -> None:
        mixed = form.mix(space, reach, rows, first, dimensions)
        for query, offset in enumerate(space.offsets(rows)):
            (output + offset + first * 4).store(mixed[query] * space.factor(query))

    for rows in e.cases(count, e.isa.attention_rows):
        if whole:
            with e.loop(first_dimension, end_dimension.at_most(whole), at_once) as first:
                mix(rows, first, at_once)
        if rest:
            with e.when(end_dimension.compare(">", first_dimension.at_least(whole))):
                mix(rows, e.constant(I64, whole), rest)


class Division(NamedTuple):
    """How one step's attention is shared out."""

    spans: int
    parts: int  # Of a span. Each takes every so many of its tiles.
    # One of these is spans times parts, and the other 0.
    whole_units: int
    staged_units: int


class AttentionArguments(NamedTuple):
    division: int
    spans: int
    rows: int
    queries: int
    output: int
    stride: int
    kv_heads: int
    group: int
    window: int
    cache: int
    block_stride: int
    slides: int
    score_stride: int
    sinks: int  # For each head, or 0.
    causal: int
    stages: int = SCORE | WEIGH | MIX
    pieces: int = 1  # Of a tile's stage.
    workspaces: int = 0  # One for each tile, or 0 to use the thread's scratch memory.
    workspace_bytes: int = 0


@helper
def _piece(first: int, end: int, step: int, piece: int, pieces: int) -> tuple[int, int]:
    start, stop = share(round_up(end - first, step) // step, piece, pieces)
    return first + start * step, min(end, first + stop * step)


def attention(variant: Variant) -> Kernel:
    tag, size, tile_rows = str(variant), variant.head_dim, variant.isa.attention_rows
    together, at_once = variant.isa.attention_vectors, mixed_at_once(variant)
    page_bytes = pages_of(size, variant.cache_bits).page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(AttentionArguments, arguments)
        spans, parts, _, _ = read(Division, a.division)
        stride, gap = a.score_stride, a.block_stride
        start, stop = share(a.kv_heads * spans * parts * a.pieces, task, tasks)
        for unit in range(start, stop):
            # Head by head, so that neighbouring tasks find a shared prefix in the cache.
            tile, piece = divmod(unit, a.pieces)
            head = tile // parts // spans
            span = read(Span, a.spans + tile // parts % spans * SPAN_BYTES)
            row = read(Row, a.rows + span.first_row * ROW_BYTES)
            cache = a.cache + head * page_bytes
            table = row.window_table if a.slides else row.block_table
            space = a.workspaces + tile * a.workspace_bytes if a.workspaces else scratch
            for first in range(tile % parts * tile_rows, span.rows * a.group, parts * tile_rows):
                count = min(tile_rows, span.rows * a.group - first)
                begin = max(0, row.position + first // a.group + 1 - a.window) // PAGE_TOKENS
                seen = 0 if a.causal else row.slice_end - 1
                end = max(seen, row.position + (first + count - 1) // a.group) // PAGE_TOKENS + 1
                if a.stages & SCORE:
                    for query in range(count):
                        token, member = divmod(first + query, a.group)
                        offset = (head * a.group + member) * 4 * size
                        int64s(space)[query] = (span.first_row + token) * a.stride + offset
                    low, high = _piece(begin, end, together, piece, a.pieces)
                    score_pages(tag, count, a.queries, space, stride, cache, table, gap, low, high)
                for query in range(piece, count if a.stages & WEIGH else 0, a.pieces):
                    newest = max(seen, row.position + (first + query) // a.group)
                    oldest = max(0, newest + 1 - a.window)
                    scores = space + SCORES_AT + query * stride
                    member = head * a.group + (first + query) % a.group
                    sink = float32s(a.sinks)[member] if a.sinks else -math.inf
                    float32s(space + FACTORS_AT)[query] = softmax_weights(
                        tag, scores, cache, table, gap, begin, end, oldest, newest, sink
                    )
                if a.stages & MIX:
                    low, high = _piece(0, size, at_once, piece, a.pieces)
                    mix_values(
                        tag,
                        count,
                        a.output,
                        space,
                        stride,
                        cache,
                        table,
                        gap,
                        begin,
                        end,
                        low,
                        high,
                    )

    return kernel
