"""The stages of attention for a tile of queries and a chunk: score, weigh, mix and merge.

Scores and mixed values are exact integer sums. Positions that a query may not see get a weight of
exactly zero, so its neighbours in the tile cannot move it. Scores are powers of two, not of e.
"""

from __future__ import annotations

import math

from backends.cpu.kernels.dot import LARGEST_SHORT, LARGEST_SUM
from backends.cpu.kernels.elementwise import capped
from backends.cpu.kernels.jit import Variant, microkernel
from backends.cpu.kernels.pages import PageTable
from backends.cpu.kernels.rounding import SMALLEST_STEP
from backends.cpu.kernels.vector import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    ROUNDER,
    Emitter,
    Float,
    Int,
    Pointer,
    Value,
    Variable,
    vector,
)
from backends.cpu.kernels.workspace import (
    CHUNK_PAGES,
    CHUNK_POSITIONS,
    PAGE_FLOATS_BYTES,
    PEAK_AT,
    STEP_AT,
    SUMS_AT,
    TOTAL_AT,
    WEIGHTS_BYTES,
    workspace_of,
)
from scheduler.config import BLOCK_SIZE

LOG2_E = math.log2(math.e)
# Lower scores count for nothing. Their weights could become subnormal, which is slow.
_LOWEST_SCORE = -48.0


def _weight_of(score: Value) -> Value:
    """Return 2 to the power of a score that is at most 0, within 4 in a million."""
    shifted = score + ROUNDER
    fraction = score - (shifted - ROUNDER)
    *coefficients, last = (math.log(2) ** power / math.factorial(power) for power in range(6))
    series = score.match(last)
    for coefficient in reversed(coefficients):
        series = series.fma(fraction, coefficient)
    scaled = series.convert("bitcast", I32) + (shifted.convert("bitcast", I32) << 23)
    return scaled.convert("bitcast", F32).where(score.compare(">", _LOWEST_SCORE), 0.0)


def _zero_sums(e: Emitter, rows: int, vectors: int) -> list[list[Variable]]:
    zero = e.constant(vector(I32, e.isa.lanes), 0)
    return [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]


@microkernel
def start_query(
    e: Emitter, variant: Variant, source: Pointer, query: Pointer, summary: Pointer, sink: Float
) -> None:
    """Round a query to integers, and start its summary with its sink, which has no value."""
    size = variant.head_dim
    integers, scale = variant.page_format.round_query(source.load(F32, size))
    query.store(variant.page_format.arrange(integers))
    (query + 2 * size).store(scale * LOG2_E)
    (summary + PEAK_AT).store(sink * LOG2_E)
    (summary + TOTAL_AT).store(sink.match(1.0))
    (summary + SUMS_AT).store(e.floats(0.0, variant.value_dim))


@microkernel
def prefetch_pages(
    e: Emitter,
    variant: Variant,
    cache: Pointer,
    blocks: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
) -> None:
    table = PageTable(cache, blocks, block_stride, end_page)
    with e.loop(first_page, end_page) as index:
        page = table.page(index)
        with e.loop(0, variant.page_format.page_bytes, CACHE_LINE) as line:
            e.prefetch(page + line, near=False)


def _share_to_prefetch(size: int, tile: Int, tiles: Int) -> tuple[Int, Int]:
    """Return where a tile starts to prefetch `size` bytes, and its step for each line it reads.

    Pages are scattered, which the hardware cannot follow. So while the tiles of a bundle work on
    one chunk, each fetches a share of the next.
    """
    return tile * size / tiles, (tiles + (CACHE_LINE - 1)) / tiles


@microkernel
def score_chunk(
    e: Emitter,
    variant: Variant,
    count: Int,
    queries: Pointer,
    scratch: Pointer,
    cache: Pointer,
    blocks: Pointer,
    block_stride: Int,
    table_end: Int,
    first_page: Int,
    pages: Int,
    tile: Int,
    tiles: Int,
) -> None:
    """Write the scores of `count` queries into the workspace, and also the values' scales."""
    form = variant.page_format
    space = workspace_of(variant)
    table = PageTable(cache, blocks, block_stride, table_end)
    at_once = e.isa.attention_vectors
    vectors_per_page = BLOCK_SIZE // e.isa.lanes
    fetch_from, fetch_step = _share_to_prefetch(form.values_at, tile, tiles)
    for rows in e.cases(count, e.isa.attention_rows):
        heads = [queries + row * space.query_bytes for row in range(rows)]
        with e.loop(0, pages, at_once) as first:
            numbers = [first_page + first + index for index in range(at_once)]
            current = [table.page(number) for number in numbers]
            following = [table.page(number + CHUNK_PAGES) for number in numbers]
            columns = [
                page + 4 * at for page in current for at in range(0, BLOCK_SIZE, e.isa.lanes)
            ]
            sums = _zero_sums(e, rows, len(columns))
            with e.loop(0, variant.head_dim // form.per_word) as word:
                for page in following:
                    e.prefetch(page + fetch_from + word * fetch_step, near=False)
                keys = [column + word * (4 * BLOCK_SIZE) for column in columns]
                form.add_products(keys, [head + word * (2 * form.per_word) for head in heads], sums)
            for index, page in enumerate(current):
                e.prefetch(following[index] + form.key_scales_at, near=False)
                e.prefetch(following[index] + form.value_scales_at, near=False)
                target = scratch + (first + index) * PAGE_FLOATS_BYTES
                value_scales = (page + form.value_scales_at).load(F32, BLOCK_SIZE)
                (target + space.value_scales_at).store(value_scales)
                key_scales = (page + form.key_scales_at).load(F32, BLOCK_SIZE)
                for row, head in enumerate(heads):
                    of_page = sums[row][index * vectors_per_page : (index + 1) * vectors_per_page]
                    dots = Value.joined([dot.get().convert("sitofp", F32) for dot in of_page])
                    query_scale = (head + 2 * variant.head_dim).load(F32)
                    (target + row * space.scores_bytes).store(dots * key_scales * query_scale)


@microkernel
def cap_scores(e: Emitter, variant: Variant, scores: Pointer, pages: Int, cap: Float) -> None:
    with e.loop(0, pages * PAGE_FLOATS_BYTES, PAGE_FLOATS_BYTES) as at:
        (scores + at).store(capped((scores + at).load(F32, BLOCK_SIZE), cap * LOG2_E))


@microkernel
def mask_scores(e: Emitter, variant: Variant, scores: Pointer, pages: Int, masks: Pointer) -> None:
    """Hide the positions whose bit is not set in their page's mask."""
    bits = e.integers([1 << position for position in range(BLOCK_SIZE)])
    with e.loop(0, pages) as page:
        is_seen = (bits & (masks + page * 4).load(I32)).compare("!=", 0)
        address = scores + page * PAGE_FLOATS_BYTES
        address.store(address.load(F32, BLOCK_SIZE).where(is_seen, -math.inf))


@microkernel
def lay_out_latent(
    e: Emitter,
    variant: Variant,
    scratch: Pointer,
    cache: Pointer,
    blocks: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
) -> None:
    """Write the values of a chunk's pages into the workspace, in latent attention."""
    if variant.latent_dim:
        table = PageTable(cache, blocks, block_stride, end_page)
        with e.loop(first_page, end_page) as index:
            target = _latent_values(variant, scratch, index)
            variant.page_format.values_of_latent(table.page(index), target)


def _latent_values(variant: Variant, scratch: Pointer, page: Int) -> Pointer:
    space = workspace_of(variant)
    return scratch + space.latent_at + (page & (CHUNK_PAGES - 1)) * space.latent_bytes


def _hide_unseen(scores: Pointer, pages: Int, oldest: Int, newest: Int) -> None:
    e = scores.e
    # Only the pages at the two ends can have positions that the query does not see.
    head_end = ((oldest + (BLOCK_SIZE - 1)) / BLOCK_SIZE).at_most(pages)
    tail_start = ((newest + 1) / BLOCK_SIZE).at_least(0)
    for start, stop in ((0, head_end), (tail_start, pages)):
        with e.loop(start, stop) as page:
            positions = e.lane_numbers(BLOCK_SIZE) + (page * BLOCK_SIZE).convert("trunc", I32)
            is_recent = positions.compare(">=", oldest.convert("trunc", I32))
            is_seen = is_recent & positions.compare("<=", newest.convert("trunc", I32))
            address = scores + page * PAGE_FLOATS_BYTES
            address.store(address.load(F32, BLOCK_SIZE).where(is_seen, -math.inf))


@microkernel
def weigh_chunk(
    e: Emitter,
    variant: Variant,
    row: Int,
    scratch: Pointer,
    pages: Int,
    oldest: Int,
    newest: Int,
    summary: Pointer,
) -> None:
    """Turn one query's scores into integer weights, which include the values' scales.

    It sees the positions from `oldest` to `newest`, counted from the start of the first page.
    """
    space = workspace_of(variant)
    scores = scratch + row * space.scores_bytes
    size = pages * PAGE_FLOATS_BYTES
    _hide_unseen(scores, pages, oldest, newest)

    peaks = Variable(e.floats(-math.inf, BLOCK_SIZE))
    with e.loop(0, size, PAGE_FLOATS_BYTES) as at:
        peaks.set((scores + at).load(F32, BLOCK_SIZE).at_least(peaks.get()))
    peak = peaks.get().largest()

    total, scaled_total, scaled_peaks = (Variable(e.floats(0.0, BLOCK_SIZE)) for _ in range(3))
    with e.loop(0, size, PAGE_FLOATS_BYTES) as at:
        weights = _weight_of((scores + at).load(F32, BLOCK_SIZE) - peak)
        scaled = weights * (scratch + space.value_scales_at + at).load(F32, BLOCK_SIZE)
        (scores + at).store(scaled)
        total.set(total.get() + weights)
        scaled_total.set(scaled_total.get() + scaled)
        scaled_peaks.set(scaled.at_least(scaled_peaks.get()))

    # Each weight must fit 16 bits, and their sum of products 32, even if all are rounded up.
    largest_total = LARGEST_SUM // variant.page_format.largest_value - CHUNK_POSITIONS
    step = scaled_peaks.get().largest() * (1 / LARGEST_SHORT)
    step = step.at_least(scaled_total.get().total() * (1 / largest_total)).at_least(SMALLEST_STEP)
    inverse = step.match(1.0) / step
    integers = scratch + space.weights_at + row * WEIGHTS_BYTES
    with e.loop(0, pages) as page:
        shifted = (scores + page * PAGE_FLOATS_BYTES).load(F32, BLOCK_SIZE).fma(inverse, ROUNDER)
        steps = shifted.convert("bitcast", I32) & 0xFFFF
        (integers + page * (2 * BLOCK_SIZE)).store(variant.page_format.arrange(steps))
    (summary + PEAK_AT).store(peak)
    (summary + TOTAL_AT).store(total.get().total())
    (summary + STEP_AT).store(step)


@microkernel
def mix_chunk(
    e: Emitter,
    variant: Variant,
    count: Int,
    summaries: Pointer,
    scratch: Pointer,
    cache: Pointer,
    blocks: Pointer,
    block_stride: Int,
    table_end: Int,
    first_page: Int,
    pages: Int,
    tile: Int,
    tiles: Int,
) -> None:
    """Add up the values by the weights of `count` queries, which completes their summaries."""
    form = variant.page_format
    space = workspace_of(variant)
    table = PageTable(cache, blocks, block_stride, table_end)
    fetch_from, fetch_step = _share_to_prefetch(form.values_at, tile, tiles)
    words = BLOCK_SIZE // form.per_word

    def values_of(page: Int) -> Pointer:
        if variant.latent_dim:
            return _latent_values(variant, scratch, page)
        return table.page(page) + form.values_at

    def mix(rows: int, first: Int, dimensions: int) -> None:
        # A last vector may reach past the head. Its extra lanes are never used.
        offsets = range(0, 4 * dimensions, 4 * e.isa.lanes)
        sums = _zero_sums(e, rows, len(offsets))
        lines_before = first * (4 * words) / CACHE_LINE
        with e.loop(0, pages) as page:
            values = values_of(first_page + page) + first * 4
            following = table.page(first_page + page + CHUNK_PAGES) + form.values_at
            ahead = Variable(following + fetch_from + lines_before * fetch_step)
            with e.loop(0, words) as word:
                for _ in range(0, 0 if variant.latent_dim else 4 * dimensions, CACHE_LINE):
                    e.prefetch(ahead.get(), near=False)
                    ahead.set(ahead.get() + fetch_step)
                columns = [values + word * (4 * variant.value_dim) + at for at in offsets]
                weights = scratch + space.weights_at + (page * words + word) * (2 * form.per_word)
                form.add_products(
                    columns, [weights + row * WEIGHTS_BYTES for row in range(rows)], sums
                )
        for row, totals in enumerate(sums):
            summary = summaries + row * space.summary_bytes
            step = (summary + STEP_AT).load(F32)
            for at, total in zip(offsets, totals, strict=True):
                (summary + SUMS_AT + first * 4 + at).store(
                    total.get().convert("sitofp", F32) * step
                )

    at_once = e.isa.attention_vectors * BLOCK_SIZE
    rest = variant.value_dim % at_once
    in_whole_passes = variant.value_dim - rest
    for rows in e.cases(count, e.isa.attention_rows):
        if in_whole_passes:
            with e.loop(0, in_whole_passes, at_once) as first:
                mix(rows, first, at_once)
        if rest:
            mix(rows, e.constant(I64, in_whole_passes), rest)


@microkernel
def merge_summaries(e: Emitter, variant: Variant, summary: Pointer, chunk: Pointer) -> None:
    """Add the summary of a query's next chunk to that of its earlier ones."""
    old_peak = (summary + PEAK_AT).load(F32)
    chunk_peak = (chunk + PEAK_AT).load(F32)
    peak = chunk_peak.at_least(old_peak)
    old_weight = _weight_of(old_peak - peak)
    chunk_weight = _weight_of(chunk_peak - peak)
    (summary + PEAK_AT).store(peak)
    for at, lanes in ((TOTAL_AT, None), (SUMS_AT, variant.value_dim)):
        earlier = (summary + at).load(F32, lanes) * old_weight
        (summary + at).store((chunk + at).load(F32, lanes).fma(chunk_weight, earlier))


@microkernel
def finish_query(e: Emitter, variant: Variant, summary: Pointer, output: Pointer) -> None:
    total = (summary + TOTAL_AT).load(F32)
    output.store((summary + SUMS_AT).load(F32, variant.value_dim) * (total.match(1.0) / total))
