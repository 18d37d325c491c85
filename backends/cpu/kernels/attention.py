"""Attention from the paged cache, with the same arithmetic for one query and for many.

Positions that a query may not see get a weight of exactly zero, so its neighbours in a tile cannot
move it. A task takes a tile through three stages. Where that would leave threads idle, the stages
run one after another and each is cut where no sum is: by pages, by queries, and by dimensions.
A prompt's tiles go in bundles, which take turns on each run of pages while that is in the cache.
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
    BUNDLE_TILES,
    FACTORS_AT,
    PAGE_SCORE_BYTES,
    PAGE_TOKENS,
    SCORES_AT,
    Reach,
    Workspace,
)

SCORE, WEIGH, MIX = 1, 2, 4
# A multiple of the int8 cache's chunks, and well within the second-level cache.
_RUN_PAGES = 64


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
    tiles: Int,
) -> None:
    """A lone tile is bound by memory, so it starts the values on their way too."""
    is_lone = (tiles.match(2) - tiles).at_least(0)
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
            scored = form.score(heads, pages[:together], pages[together:], is_lone)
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
    resumes: Int,
    finishes: Int,
) -> None:
    """Between two runs of pages, the output holds the sums so far."""
    form, at_once = pages_of(variant.head_dim, variant.cache_bits), mixed_at_once(variant)
    space, reach = (
        Workspace(workspace, stride),
        Reach(cache, table, block_stride, first_page, end_page),
    )
    rest = variant.head_dim % at_once
    whole = variant.head_dim - rest

    def mix(rows: int, first: Int, dimensions: int) -> None:
        targets = [output + offset + first * 4 for offset in space.offsets(rows)]
        sums = [each.load(F32, dimensions).where(resumes.compare("!=", 0), 0.0) for each in targets]
        mixed = form.mix(space, reach, sums, first)
        for query, offset in enumerate(space.offsets(rows)):
            factor = space.factor(query).where(finishes.compare("!=", 0), 1.0)
            (output + offset + first * 4).store(mixed[query] * factor)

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
    workspace_bytes: int
    stages: int = SCORE | WEIGH | MIX
    pieces: int = 1  # Of a tile's stage.
    workspaces: int = 0  # One for each tile, or 0 to use the thread's scratch memory.


@helper
def _piece(first: int, end: int, step: int, piece: int, pieces: int) -> tuple[int, int]:
    start, stop = share(round_up(end - first, step) // step, piece, pieces)
    return first + start * step, min(end, first + stop * step)


@helper
def _seen_by(a: AttentionArguments, row: Row, query: int) -> tuple[int, int]:
    """The oldest and the newest position, for a query of the span that starts with `row`."""
    newest = max(0 if a.causal else row.slice_end - 1, row.position + query // a.group)
    return max(0, newest + 1 - a.window), newest


@helper
def _pages_of_tile(a: AttentionArguments, row: Row, first: int, last: int) -> tuple[int, int]:
    return _seen_by(a, row, first)[0] // PAGE_TOKENS, _seen_by(a, row, last)[1] // PAGE_TOKENS + 1


def attention(variant: Variant) -> Kernel:
    tag, size, tile_rows = str(variant), variant.head_dim, variant.isa.attention_rows
    together, at_once = variant.isa.attention_vectors, mixed_at_once(variant)
    page_bytes = pages_of(size, variant.cache_bits).page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(AttentionArguments, arguments)
        spans, parts, _, _ = read(Division, a.division)
        stride, gap, step = a.score_stride, a.block_stride, parts * tile_rows
        start, stop = share(a.kv_heads * spans * parts * a.pieces, task, tasks)
        for unit in range(start, stop):
            # Head by head, so that neighbouring tasks find a shared prefix in the cache.
            tile, piece = divmod(unit, a.pieces)
            head = tile // parts // spans
            span = read(Span, a.spans + tile // parts % spans * SPAN_BYTES)
            row = read(Row, a.rows + span.first_row * ROW_BYTES)
            cache, queries = a.cache + head * page_bytes, span.rows * a.group
            table = row.window_table if a.slides else row.block_table
            spaces = a.workspaces + tile * a.workspace_bytes if a.workspaces else scratch
            for bundle in range(tile % parts * tile_rows, queries, BUNDLE_TILES * step):
                tiles = min(BUNDLE_TILES, (queries - bundle + step - 1) // step)
                last = min(queries, bundle + (tiles - 1) * step + tile_rows) - 1
                from_page, to_page = _pages_of_tile(a, row, bundle, last)
                run = _RUN_PAGES if tiles > 1 else to_page
                runs = range(from_page // run * run, to_page, run)
                for at in runs if a.stages & SCORE else range(0):
                    for number in range(tiles):
                        first, space = bundle + number * step, spaces + number * a.workspace_bytes
                        count = min(tile_rows, queries - first)
                        for query in range(count):
                            token, member = divmod(first + query, a.group)
                            offset = (head * a.group + member) * 4 * size
                            int64s(space)[query] = (span.first_row + token) * a.stride + offset
                        begin, end = _pages_of_tile(a, row, first, first + count - 1)
                        begin, end = max(begin, at), min(end, at + run)
                        low, high = _piece(begin, end, together, piece, a.pieces)
                        score_pages(
                            tag,
                            count,
                            a.queries,
                            space,
                            stride,
                            cache,
                            table,
                            gap,
                            low,
                            high,
                            tiles,
                        )
                for number in range(tiles if a.stages & WEIGH else 0):
                    first, space = bundle + number * step, spaces + number * a.workspace_bytes
                    count = min(tile_rows, queries - first)
                    begin, end = _pages_of_tile(a, row, first, first + count - 1)
                    for query in range(piece, count, a.pieces):
                        oldest, newest = _seen_by(a, row, first + query)
                        scores = space + SCORES_AT + query * stride
                        member = head * a.group + (first + query) % a.group
                        sink = float32s(a.sinks)[member] if a.sinks else -math.inf
                        float32s(space + FACTORS_AT)[query] = softmax_weights(
                            tag, scores, cache, table, gap, begin, end, oldest, newest, sink
                        )
                low, high = _piece(0, size, at_once, piece, a.pieces)
                for at in runs if a.stages & MIX else range(0):
                    for number in range(tiles):
                        first, space = bundle + number * step, spaces + number * a.workspace_bytes
                        count = min(tile_rows, queries - first)
                        begin, end = _pages_of_tile(a, row, first, first + count - 1)
                        if at < end and begin < at + run:
                            mix_values(
                                tag,
                                count,
                                a.output,
                                space,
                                stride,
                                cache,
                                table,
                                gap,
                                max(begin, at),
                                min(end, at + run),
                                low,
                                high,
                                at > begin,
                                at + run >= end,
                            )

    return kernel
