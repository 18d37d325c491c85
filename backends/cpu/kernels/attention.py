"""Attention from the paged cache, with the same arithmetic for one query and for many.

A span is a few consecutive tokens of one slice. Its queries for one KV head are cut into tiles, and
a task takes a tile through three stages: scores, softmax and mixing. Where that would leave threads
idle, the stages run one after another and each is cut into pieces where no sum is: by pages, by
queries, and by dimensions. A prompt's tiles go in bundles, which take turns on each run of pages
while that is in the processor's cache.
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
from backends.cpu.kernels.jit import Kernel, Variant, helper, inlined_helper
from backends.cpu.kernels.memory import float32s, int64s, read, round_up, share
from backends.cpu.kernels.pages import pages_of
from backends.cpu.kernels.workspace import (
    BUNDLE_TILES,
    FACTORS_AT,
    SCORES_AT,
)
from scheduler.config import BLOCK_SIZE

SCORE = 1
SOFTMAX = 2
MIX = 4
# A multiple of the int8 cache's chunks, and well within the second-level cache.
_RUN_PAGES = 64


class Division(NamedTuple):
    """How one step's attention is divided into units of work."""

    spans: int
    parts: int  # Of a span. Its tiles are dealt out to them in rotation.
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
    group: int  # The query heads that share a KV head.
    window: int
    cache: int
    block_stride: int
    table_index: int
    score_stride: int
    sinks: int  # For each head, or 0.
    causal: int
    workspace_bytes: int
    stages: int = SCORE | SOFTMAX | MIX
    pieces: int = 1  # Of a tile's stage.
    workspaces: int = 0  # One for each tile, or 0 to use the thread's scratch memory.


class _Bundle(NamedTuple):
    """Up to `BUNDLE_TILES` tiles of one span's queries for one KV head."""

    first_row: int
    position: int  # Of the span's first token.
    slice_end: int
    kv_head: int
    cache: int  # That head's page in the first block.
    block_table: int
    # Queries are numbered through the span, token by token. Its tiles start `tile_step` apart.
    first_query: int
    span_queries: int
    tile_rows: int
    tile_step: int
    tiles: int
    workspaces: int
    piece: int


class _Tile(NamedTuple):
    first_query: int
    queries: int
    workspace: int
    # The pages that its queries see.
    first_page: int
    end_page: int


@helper
def _piece_of(first: int, end: int, step: int, piece: int, pieces: int) -> tuple[int, int]:
    """Return one piece of the range from `first` to `end`, cut at multiples of `step`."""
    start, stop = share(round_up(end - first, step) // step, piece, pieces)
    return first + start * step, min(end, first + stop * step)


@helper
def _visible(args: AttentionArguments, bundle: _Bundle, query: int) -> tuple[int, int]:
    """Return the oldest and the newest position that a query sees."""
    own_position = bundle.position + query // args.group
    newest = own_position if args.causal else bundle.slice_end - 1
    return max(0, newest + 1 - args.window), newest


@helper
def _tile_of(args: AttentionArguments, bundle: _Bundle, number: int) -> _Tile:
    first = bundle.first_query + number * bundle.tile_step
    end = min(first + bundle.tile_rows, bundle.span_queries)
    oldest, _ = _visible(args, bundle, first)
    _, newest = _visible(args, bundle, end - 1)
    workspace = bundle.workspaces + number * args.workspace_bytes
    return _Tile(first, end - first, workspace, oldest // BLOCK_SIZE, newest // BLOCK_SIZE + 1)


@helper
def _page_runs(args: AttentionArguments, bundle: _Bundle) -> tuple[int, int, int]:
    """Return the start, the end and the length of the runs of pages that tiles take turns on."""
    first_page = _tile_of(args, bundle, 0).first_page
    end_page = _tile_of(args, bundle, bundle.tiles - 1).end_page
    run_pages = _RUN_PAGES if bundle.tiles > 1 else end_page
    return first_page // run_pages * run_pages, end_page, run_pages


@helper
def _write_offsets(args: AttentionArguments, bundle: _Bundle, tile: _Tile, head_dim: int) -> None:
    """Note in the tile's workspace where its queries lie among the step's rows."""
    for query in range(tile.queries):
        token, member = divmod(tile.first_query + query, args.group)
        head = bundle.kv_head * args.group + member
        row = bundle.first_row + token
        int64s(tile.workspace)[query] = row * args.stride + head * 4 * head_dim


@inlined_helper
def _score(
    tag: str, args: AttentionArguments, bundle: _Bundle, head_dim: int, pages_at_once: int
) -> None:
    start, stop, run_pages = _page_runs(args, bundle)
    for run in range(start, stop, run_pages):
        for number in range(bundle.tiles):
            tile = _tile_of(args, bundle, number)
            _write_offsets(args, bundle, tile, head_dim)
            first = max(tile.first_page, run)
            end = min(tile.end_page, run + run_pages)
            first_page, end_page = _piece_of(first, end, pages_at_once, bundle.piece, args.pieces)
            score_pages(
                tag,
                tile.queries,
                args.queries,
                tile.workspace,
                args.score_stride,
                bundle.cache,
                bundle.block_table,
                args.block_stride,
                first_page,
                end_page,
                bundle.tiles,
            )


@inlined_helper
def _softmax(tag: str, args: AttentionArguments, bundle: _Bundle) -> None:
    for number in range(bundle.tiles):
        tile = _tile_of(args, bundle, number)
        for query in range(bundle.piece, tile.queries, args.pieces):
            oldest, newest = _visible(args, bundle, tile.first_query + query)
            head = bundle.kv_head * args.group + (tile.first_query + query) % args.group
            sink = float32s(args.sinks)[head] if args.sinks else -math.inf
            float32s(tile.workspace + FACTORS_AT)[query] = softmax_weights(
                tag,
                tile.workspace + SCORES_AT + query * args.score_stride,
                bundle.cache,
                bundle.block_table,
                args.block_stride,
                tile.first_page,
                tile.end_page,
                oldest,
                newest,
                sink,
            )


@inlined_helper
def _mix(
    tag: str, args: AttentionArguments, bundle: _Bundle, head_dim: int, dims_at_once: int
) -> None:
    first_dim, end_dim = _piece_of(0, head_dim, dims_at_once, bundle.piece, args.pieces)
    start, stop, run_pages = _page_runs(args, bundle)
    for run in range(start, stop, run_pages):
        run_end = run + run_pages
        for number in range(bundle.tiles):
            tile = _tile_of(args, bundle, number)
            if run < tile.end_page and tile.first_page < run_end:
                resumes = run > tile.first_page
                finishes = run_end >= tile.end_page
                mix_values(
                    tag,
                    tile.queries,
                    args.output,
                    tile.workspace,
                    args.score_stride,
                    bundle.cache,
                    bundle.block_table,
                    args.block_stride,
                    max(tile.first_page, run),
                    min(tile.end_page, run_end),
                    first_dim,
                    end_dim,
                    resumes,
                    finishes,
                )


def attention(variant: Variant) -> Kernel:
    tag = str(variant)
    head_dim = variant.head_dim
    tile_rows = variant.isa.attention_rows
    pages_at_once = variant.isa.attention_vectors
    dims_at_once = mixed_at_once(variant)
    page_bytes = pages_of(head_dim, variant.cache_bits).page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(AttentionArguments, arguments)
        spans, parts, _, _ = read(Division, args.division)
        tile_step = parts * tile_rows
        start, stop = share(args.kv_heads * spans * parts * args.pieces, task, tasks)
        for unit in range(start, stop):
            # Head by head, so that neighbouring tasks find a shared prefix in the cache.
            whole_unit, piece = divmod(unit, args.pieces)
            head_and_span, part = divmod(whole_unit, parts)
            kv_head, span_number = divmod(head_and_span, spans)
            span = read(Span, args.spans + span_number * SPAN_BYTES)
            row = read(Row, args.rows + span.first_row * ROW_BYTES)
            queries = span.rows * args.group
            workspaces = scratch
            if args.workspaces:
                workspaces = args.workspaces + whole_unit * args.workspace_bytes
            for first_query in range(part * tile_rows, queries, BUNDLE_TILES * tile_step):
                tiles_left = (queries - first_query + tile_step - 1) // tile_step
                bundle = _Bundle(
                    first_row=span.first_row,
                    position=row.position,
                    slice_end=row.slice_end,
                    kv_head=kv_head,
                    cache=args.cache + kv_head * page_bytes,
                    block_table=int64s(row.block_tables)[args.table_index],
                    first_query=first_query,
                    span_queries=queries,
                    tile_rows=tile_rows,
                    tile_step=tile_step,
                    tiles=min(BUNDLE_TILES, tiles_left),
                    workspaces=workspaces,
                    piece=piece,
                )
                if args.stages & SCORE:
                    _score(tag, args, bundle, head_dim, pages_at_once)
                if args.stages & SOFTMAX:
                    _softmax(tag, args, bundle)
                if args.stages & MIX:
                    _mix(tag, args, bundle, head_dim, dims_at_once)

    return kernel
