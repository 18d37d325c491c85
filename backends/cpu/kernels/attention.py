"""Attention from the paged cache, with the same arithmetic for one query and for many.

A task takes a tile of queries through three stages. Where that would leave threads idle, the stages
run one after another and each is cut where no sum is: by pages, by queries, and by dimensions.
A prompt's tiles go in bundles, which take turns on each run of pages while that is in the cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.attention_stages import (
    mix_values,
    mixed_at_once,
    score_pages,
    softmax_weights,
)
from backends.cpu.kernels.batch import ROW_BYTES, SPAN_BYTES, Row, Span
from backends.cpu.kernels.jit import Kernel, Variant, helper
from backends.cpu.kernels.memory import float32s, int64s, read, round_up, share
from backends.cpu.kernels.pages import pages_of
from backends.cpu.kernels.workspace import (
    BUNDLE_TILES,
    FACTORS_AT,
    SCORES_AT,
)
from scheduler.config import BLOCK_SIZE

SCORE, WEIGH, MIX = 1, 2, 4
# A multiple of the int8 cache's chunks, and well within the second-level cache.
_RUN_PAGES = 64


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
    table_index: int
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
def _reach(a: AttentionArguments, row: Row, first: int, end: int) -> tuple[int, int, int]:
    """How many these queries are, and the first and the end page that they see."""
    oldest, newest = _seen_by(a, row, first)[0], _seen_by(a, row, end - 1)[1]
    return end - first, oldest // BLOCK_SIZE, newest // BLOCK_SIZE + 1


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
            table = int64s(row.block_tables)[a.table_index]
            spaces = a.workspaces + tile * a.workspace_bytes if a.workspaces else scratch
            for bundle in range(tile % parts * tile_rows, queries, BUNDLE_TILES * step):
                tiles = min(BUNDLE_TILES, (queries - bundle + step - 1) // step)
                end_query = min(queries, bundle + (tiles - 1) * step + tile_rows)
                _, from_page, to_page = _reach(a, row, bundle, end_query)
                run = _RUN_PAGES if tiles > 1 else to_page
                runs = range(from_page // run * run, to_page, run)
                for at in runs if a.stages & SCORE else range(0):
                    for number in range(tiles):
                        first, space = bundle + number * step, spaces + number * a.workspace_bytes
                        count, begin, end = _reach(a, row, first, min(first + tile_rows, queries))
                        for query in range(count):
                            token, member = divmod(first + query, a.group)
                            offset = (head * a.group + member) * 4 * size
                            int64s(space)[query] = (span.first_row + token) * a.stride + offset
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
                    count, begin, end = _reach(a, row, first, min(first + tile_rows, queries))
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
                        count, begin, end = _reach(a, row, first, min(first + tile_rows, queries))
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
