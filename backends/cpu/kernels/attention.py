"""Attention from the paged cache.

A section is some consecutive tokens of one slice, and a task takes its queries for one KV head.
Where that would leave threads idle, a section is cut into parts. If they still would be, one call
summarises the chunks of positions side by side, and a second call merges them.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, SECTION_BYTES, Row, Section
from backends.cpu.kernels.bundles import MERGE, SUMMARISE, Bundle, Staging, attend
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.kernels.memory import int64s, read, share
from backends.cpu.kernels.workspace import BUNDLE_TILES, workspace_of


class Division(NamedTuple):
    """How one step's attention is divided into units of work."""

    sections: int
    parts: int  # Of a section's queries. In stages, a part is at most one tile.
    # One of these is sections times parts, and the other 0.
    whole_units: int
    staged_units: int


class AttentionArguments(NamedTuple):
    division: int
    sections: int
    rows: int
    queries: int
    query_stride: int
    output: int
    stride: int
    kv_heads: int
    group: int  # The query heads that share a KV head.
    window: int
    cache: int
    block_stride: int
    table_index: int
    sinks: int  # For each head, or 0.
    causal: int
    cap: float
    bias: int
    bias_reach: int
    sees_whole_runs: int = 0
    stages: int = SUMMARISE | MERGE
    pieces: int = 1  # Of a unit's chunks.
    # Between stages: the address of all units' summaries, and the size of one unit's.
    summaries: int = 0
    summaries_bytes: int = 0


def attention(variant: Variant) -> Kernel:
    tag = str(variant)
    space = workspace_of(variant)
    most_queries = BUNDLE_TILES * space.tile_rows

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(AttentionArguments, arguments)
        sections, parts, _, _ = read(Division, args.division)
        start, stop = share(args.kv_heads * sections * parts * args.pieces, task, tasks)
        for index in range(start, stop):
            # Head by head, so that neighbouring tasks find a shared prefix in the cache.
            unit, piece = divmod(index, args.pieces)
            head_and_section, part = divmod(unit, parts)
            kv_head, section_number = divmod(head_and_section, sections)
            section = read(Section, args.sections + section_number * SECTION_BYTES)
            rows = args.rows + section.first_row * ROW_BYTES
            row = read(Row, rows)
            rows_of_runs = rows if args.sees_whole_runs else 0
            first_head = kv_head * args.group
            queries = args.queries + section.first_row * args.query_stride
            output = args.output + section.first_row * args.stride
            sinks = args.sinks + 4 * first_head if args.sinks else 0
            bias = args.bias + 4 * first_head * (2 * args.bias_reach + 1) if args.bias else 0
            summaries = args.summaries + unit * args.summaries_bytes
            staging = Staging(args.stages, piece, args.pieces, summaries)
            first, end = share(section.rows * args.group, part, parts)
            for first_query in range(first, end, most_queries):
                bundle = Bundle(
                    queries=queries + first_head * space.head_bytes,
                    query_stride=args.query_stride,
                    output=output + first_head * space.output_bytes,
                    stride=args.stride,
                    group=args.group,
                    first_query=first_query,
                    query_count=min(most_queries, end - first_query),
                    sinks=sinks,
                    first_position=row.position,
                    last_position=row.slice_end - 1,
                    causal=args.causal,
                    window=args.window,
                    cache=args.cache + kv_head * space.page_bytes,
                    block_table=int64s(row.block_tables)[args.table_index],
                    block_stride=args.block_stride,
                    cap=args.cap,
                    bias=bias,
                    bias_reach=args.bias_reach,
                    masks=0,
                    rows=rows_of_runs,
                    earliest=0,
                )
                attend(tag, space, bundle, staging, scratch)

    return kernel
