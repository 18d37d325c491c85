"""Takes a bundle of queries through attention, with the same arithmetic for one query as for many.

A bundle is some consecutive queries of one KV head, in tiles. Each chunk of positions is summarised
apart from the others, and a query's summaries are merged in order.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.attention_stages import (
    LOG2_E,
    cap_scores,
    finish_query,
    lay_out_latent,
    mask_scores,
    merge_summaries,
    mix_chunk,
    prefetch_pages,
    score_chunk,
    start_query,
    weigh_chunk,
)
from backends.cpu.kernels.batch import ROW_BYTES, Row
from backends.cpu.kernels.jit import helper, inlined_helper
from backends.cpu.kernels.memory import float32s, read, share
from backends.cpu.kernels.workspace import CHUNK_PAGES, Workspace
from scheduler.config import BLOCK_SIZE

SUMMARISE = 1
MERGE = 2


class Bundle(NamedTuple):
    # Queries are numbered token by token, from the first token's first head of the group.
    queries: int
    query_stride: int
    output: int
    stride: int
    group: int  # The query heads that share the KV head.
    first_query: int
    query_count: int
    sinks: int  # For each head of the group, or 0.
    # A token sees those less than `window` before it, and if it is not causal after it.
    first_position: int
    last_position: int
    causal: int
    window: int
    cache: int  # The KV head's page in the first block.
    block_table: int
    block_stride: int
    cap: float  # Or 0.
    # For each head of the group, a value for each distance from -reach to reach; or 0.
    bias: int
    bias_reach: int
    masks: int  # For each page, a bit for each position that is seen; or 0 for all.
    rows: int  # If tokens see the rest of their runs, the first token's `Row`; or 0.
    earliest: int  # No token sees a position before this one.


class Staging(NamedTuple):
    """Lets several threads summarise one tile's chunks, which a later call then merges."""

    stages: int
    piece: int
    pieces: int
    summaries: int  # [chunk, query], or 0 if each is merged at once.


UNSTAGED = Staging(SUMMARISE | MERGE, piece=0, pieces=1, summaries=0)


@helper
def _own_position(bundle: Bundle, query: int) -> int:
    return bundle.first_position + (bundle.first_query + query) // bundle.group


@helper
def _positions_seen(bundle: Bundle, query: int) -> tuple[int, int]:
    """Return the oldest and the newest position that a query of the bundle sees."""
    own = _own_position(bundle, query)
    newest = own if bundle.causal else min(own + bundle.window - 1, bundle.last_position)
    if bundle.rows:
        newest = read(Row, bundle.rows + (own - bundle.first_position) * ROW_BYTES).run_last
    return max(bundle.earliest, own + 1 - bundle.window), newest


@helper
def _pages_seen(bundle: Bundle, first_query: int, count: int) -> tuple[int, int]:
    """Return the first and the end page that some queries of the bundle see."""
    oldest, _ = _positions_seen(bundle, first_query)
    _, newest = _positions_seen(bundle, first_query + count - 1)
    return oldest // BLOCK_SIZE, newest // BLOCK_SIZE + 1


@helper
def _within(chunk: int, pages: tuple[int, int]) -> tuple[int, int]:
    """Return the part of a range of pages that lies in a chunk."""
    first_page, end_page = pages
    return max(first_page, chunk * CHUNK_PAGES), min(end_page, (chunk + 1) * CHUNK_PAGES)


@helper
def _row_offset(bundle: Bundle, query: int, stride: int, head_bytes: int) -> int:
    token, head = divmod(bundle.first_query + query, bundle.group)
    return token * stride + head * head_bytes


@helper
def _add_bias(bundle: Bundle, query: int, scores: int, origin: int, count: int) -> None:
    """Add the bias to a query's scores for `count` positions from `origin` on."""
    reach = bundle.bias_reach
    head = (bundle.first_query + query) % bundle.group
    bias = float32s(bundle.bias + 4 * head * (2 * reach + 1))
    first_distance = origin - _own_position(bundle, query)
    for index in range(count):
        distance = min(max(first_distance + index, -reach), reach)
        float32s(scores)[index] += bias[distance + reach] * LOG2_E


@helper
def _sink(bundle: Bundle, query: int) -> float:
    head = (bundle.first_query + query) % bundle.group
    return float(float32s(bundle.sinks)[head]) if bundle.sinks else -math.inf


@inlined_helper
def attend(tag: str, space: Workspace, bundle: Bundle, staging: Staging, scratch: int) -> None:
    queries = scratch + space.queries_at
    summaries = scratch + space.summaries_at
    for query in range(bundle.query_count):
        start_query(
            tag,
            bundle.queries + _row_offset(bundle, query, bundle.query_stride, space.head_bytes),
            queries + query * space.query_bytes,
            summaries + query * space.summary_bytes,
            _sink(bundle, query),
        )

    all_pages = _pages_seen(bundle, 0, bundle.query_count)
    first_chunk = all_pages[0] // CHUNK_PAGES
    chunk_count = (all_pages[1] - 1) // CHUNK_PAGES + 1 - first_chunk
    start, stop = share(chunk_count, staging.piece, staging.pieces)
    if staging.stages & SUMMARISE and start < stop:
        # Each later chunk is fetched during the one before it.
        first_page, end_page = _within(first_chunk + start, all_pages)
        prefetch_pages(
            tag, bundle.cache, bundle.block_table, bundle.block_stride, first_page, end_page
        )

    tiles = (bundle.query_count + space.tile_rows - 1) // space.tile_rows
    for chunk in range(first_chunk + start, first_chunk + stop):
        of_chunk = scratch + space.chunk_summaries_at
        if staging.summaries:
            of_chunk = staging.summaries + chunk * space.tile_rows * space.summary_bytes
        if staging.stages & SUMMARISE:
            first_page, end_page = _within(chunk, all_pages)
            lay_out_latent(
                tag,
                scratch,
                bundle.cache,
                bundle.block_table,
                bundle.block_stride,
                first_page,
                end_page,
            )
        for tile in range(tiles):
            first, end = share(bundle.query_count, tile, tiles)
            if staging.stages & SUMMARISE:
                _summarise(tag, space, bundle, chunk, tile, tiles, of_chunk, scratch)
            if staging.stages & MERGE:
                for query in range(first, end):
                    addend = of_chunk + (query - first) * space.summary_bytes
                    merge_summaries(tag, summaries + query * space.summary_bytes, addend)

    if staging.stages & MERGE:
        for query in range(bundle.query_count):
            output = bundle.output + _row_offset(bundle, query, bundle.stride, space.output_bytes)
            finish_query(tag, summaries + query * space.summary_bytes, output)


@inlined_helper
def _summarise(
    tag: str,
    space: Workspace,
    bundle: Bundle,
    chunk: int,
    tile: int,
    tiles: int,
    summaries: int,
    scratch: int,
) -> None:
    """Write the chunk's summary for each query of a tile. That of an unseen chunk adds nothing."""
    first, end = share(bundle.query_count, tile, tiles)
    count = end - first
    _, table_end = _pages_seen(bundle, 0, bundle.query_count)
    first_page, end_page = _within(chunk, _pages_seen(bundle, first, count))
    pages = max(0, end_page - first_page)
    score_chunk(
        tag,
        count,
        scratch + space.queries_at + first * space.query_bytes,
        scratch,
        bundle.cache,
        bundle.block_table,
        bundle.block_stride,
        table_end,
        first_page,
        pages,
        tile,
        tiles,
    )
    origin = first_page * BLOCK_SIZE
    for row in range(count):
        scores = scratch + row * space.scores_bytes
        if bundle.cap:
            cap_scores(tag, scores, pages, bundle.cap)
        if bundle.bias:
            _add_bias(bundle, first + row, scores, origin, pages * BLOCK_SIZE)
        if bundle.masks:
            mask_scores(tag, scores, pages, bundle.masks + 4 * first_page)
        oldest, newest = _positions_seen(bundle, first + row)
        summary = summaries + row * space.summary_bytes
        weigh_chunk(tag, row, scratch, pages, oldest - origin, newest - origin, summary)
    mix_chunk(
        tag,
        count,
        summaries,
        scratch,
        bundle.cache,
        bundle.block_table,
        bundle.block_stride,
        table_end,
        first_page,
        pages,
        tile,
        tiles,
    )
