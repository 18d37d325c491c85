"""Attention from the paged cache, with the same arithmetic for one query and for many.

A score is one chain over dimensions and an output one chain over positions. Positions that a
query may not see get a weight of exactly zero, so its neighbours in a tile cannot move it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, SPAN_BYTES, Row, Span
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, int64s, read, share
from backends.cpu.kernels.rope import PAGE_TOKENS, page_bytes
from backends.cpu.kernels.vector import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    ROW_LANES,
    Emitter,
    Float,
    Int,
    Pointer,
    Value,
    Variable,
)

# Scratch memory: each query's offset, then each one's normaliser, then each one's scores.
FACTORS_AT, SCORES_AT = 64, 128
PAGE_SCORE_BYTES = 4 * PAGE_TOKENS


def score_stride(isa: Isa, context_length: int) -> int:
    pages = context_length // PAGE_TOKENS + 1 + isa.attention_vectors
    return (pages | 1) * PAGE_SCORE_BYTES  # Odd, so that rows fall in different cache sets.


def scratch_bytes(isa: Isa, context_length: int) -> int:
    return SCORES_AT + isa.attention_rows * score_stride(isa, context_length)


def _page(cache: Pointer, table: Pointer, index: Int, block_stride: Int) -> Pointer:
    return cache + (table + index * 4).load(I32).convert("sext", I64) * block_stride


def _offsets(scratch: Pointer, count: int) -> list[Value]:
    return [(scratch + 8 * query).load(I64) for query in range(count)]


@microkernel
def score_pages(
    e: Emitter,
    variant: Variant,
    count: Int,
    queries: Pointer,
    scratch: Pointer,
    stride: Int,
    cache: Pointer,
    table: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
) -> None:
    size, together = variant.head_dim, e.isa.attention_vectors
    for rows in e.cases(count, e.isa.attention_rows):
        heads = [queries + offset for offset in _offsets(scratch, rows)]
        with e.loop(first_page, end_page, together) as first:
            pages = [
                _page(cache, table, (first + index).at_most(end_page - 1), block_stride)
                for index in range(2 * together)
            ]
            pages, following = pages[:together], pages[together:]
            sums = [[Variable(e.floats(0.0)) for _ in pages] for _ in heads]
            with e.loop(0, size, 2) as pair:
                at = pair * (2 * PAGE_TOKENS)
                # Pages are scattered, which the hardware prefetcher cannot follow.
                for page, next_page in zip(pages, following, strict=True):
                    e.prefetch(next_page + at)
                    e.prefetch(page + page_bytes(size) // 2 + at, near=False)
                for odd in range(2):
                    keys = [(p + at + odd * CACHE_LINE // 2).load_halves(ROW_LANES) for p in pages]
                    for head, row in zip(heads, sums, strict=True):
                        value = (head + pair * 4 + 4 * odd).load(F32).splat(ROW_LANES)
                        for key, total in zip(keys, row, strict=True):
                            total.add_product(key, value)
            for query, row in enumerate(sums):
                scores = scratch + SCORES_AT + stride * query + first * PAGE_SCORE_BYTES
                for index, total in enumerate(row):
                    (scores + index * PAGE_SCORE_BYTES).store(total.get())


@microkernel
def softmax_weights(
    e: Emitter,
    variant: Variant,
    scores: Pointer,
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
    return peak.match(1.0) / (total.get().total() + (sink - peak).exp())


@microkernel
def mix_values(
    e: Emitter,
    variant: Variant,
    count: Int,
    output: Pointer,
    scratch: Pointer,
    stride: Int,
    cache: Pointer,
    table: Pointer,
    block_stride: Int,
    first_page: Int,
    end_page: Int,
) -> None:
    size, together = variant.head_dim, e.isa.attention_vectors
    at_once = together * ROW_LANES
    whole = size - size % at_once
    rest = [min(ROW_LANES, size - at) for at in range(whole, size, ROW_LANES)]

    def mix(rows: int, first: Int, widths: list[int]) -> None:
        part = [(first + index * ROW_LANES, lanes) for index, lanes in enumerate(widths)]
        sums = [[Variable(e.floats(0.0, lanes)) for lanes in widths] for _ in range(rows)]
        with e.loop(first_page, end_page) as page:
            values = _page(cache, table, page, block_stride) + page_bytes(size) // 2
            weights = scratch + SCORES_AT + page * PAGE_SCORE_BYTES
            with e.loop(0, PAGE_TOKENS) as slot:
                source = values + slot * (2 * size)
                loaded = [(source + at * 2).load_halves(lanes) for at, lanes in part]
                for query, row in enumerate(sums):
                    weight = (weights + stride * query + slot * 4).load(F32)
                    for value, total in zip(loaded, row, strict=True):
                        total.add_product(value, weight)
        for query, offset in enumerate(_offsets(scratch, rows)):
            factor = (scratch + FACTORS_AT + 4 * query).load(F32)
            for (at, _), total in zip(part, sums[query], strict=True):
                (output + offset + at * 4).store(total.get() * factor)

    for rows in e.cases(count, e.isa.attention_rows):
        if whole:
            with e.loop(0, whole, at_once) as first:
                mix(rows, first, [ROW_LANES] * together)
        if rest:
            mix(rows, e.constant(I64, whole), rest)


class AttentionArguments(NamedTuple):
    span_count: int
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


def attention(variant: Variant) -> Kernel:
    tag, tile_rows = str(variant), variant.isa.attention_rows
    head_bytes, page_size = 4 * variant.head_dim, page_bytes(variant.head_dim)

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(AttentionArguments, arguments)
        spans, stride, gap = int64s(a.span_count)[0], a.score_stride, a.block_stride
        start, stop = share(spans * a.kv_heads, task, tasks)
        for unit in range(start, stop):
            # Head by head, so that neighbouring tasks find a shared prefix in the cache.
            head, span = unit // spans, read(Span, a.spans + unit % spans * SPAN_BYTES)
            row = read(Row, a.rows + span.first_row * ROW_BYTES)
            cache = a.cache + head * page_size
            table = row.window_table if a.slides else row.block_table
            for first in range(0, span.rows * a.group, tile_rows):
                count = min(tile_rows, span.rows * a.group - first)
                for query in range(count):
                    token, member = divmod(first + query, a.group)
                    offset = (head * a.group + member) * head_bytes
                    int64s(scratch)[query] = (span.first_row + token) * a.stride + offset
                begin = max(0, row.position + first // a.group + 1 - a.window) // PAGE_TOKENS
                seen = 0 if a.causal else row.slice_end - 1
                end = max(seen, row.position + (first + count - 1) // a.group) // PAGE_TOKENS + 1
                score_pages(tag, count, a.queries, scratch, stride, cache, table, gap, begin, end)
                for query in range(count):
                    newest = max(seen, row.position + (first + query) // a.group)
                    oldest = max(0, newest + 1 - a.window)
                    scores = scratch + SCORES_AT + query * stride
                    member = head * a.group + (first + query) % a.group
                    sink = float32s(a.sinks)[member] if a.sinks else -math.inf
                    factor = softmax_weights(tag, scores, begin, end, oldest, newest, sink)
                    float32s(scratch + FACTORS_AT)[query] = factor
                mix_values(tag, count, a.output, scratch, stride, cache, table, gap, begin, end)

    return kernel
