"""Attention to the runs of positions that an indexer picks: its keys, its choice, and the rest.

A token attends to the pages that have any of its runs, as if those were its whole sequence. So its
arithmetic depends on its picks alone, and its cost on their number.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, Row
from backends.cpu.kernels.bundles import UNSTAGED, Bundle, attend
from backends.cpu.kernels.jit import Kernel, Variant, helper, microkernel
from backends.cpu.kernels.memory import float32s, int32s, int64s, read, round_up, share
from backends.cpu.kernels.rope import rotate_head
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.selection import select_top
from backends.cpu.kernels.vector import F32, ROW_LANES, Emitter, Float, Int, Pointer, Variable
from backends.cpu.kernels.workspace import BUNDLE_TILES, workspace_of
from scheduler.config import BLOCK_SIZE


class IndexArguments(NamedTuple):
    rowset: int
    rows: int
    queries: int
    query_stride: int
    keys: int
    key_stride: int
    heads: int
    angles: int
    run: int
    pick_count: int
    cache: int
    block_stride: int
    table_index: int
    output: int
    stride: int


@helper
def _cached_key(args: IndexArguments, row: Row, run: int, key_bytes: int) -> int:
    page, in_page = divmod(run * args.run, BLOCK_SIZE)
    block = int32s(int64s(row.block_tables)[args.table_index])[page]
    return int(args.cache + block * args.block_stride + in_page // args.run * key_bytes)


def write_keys(variant: Variant) -> Kernel:
    """Build the kernel that rotates the queries, and caches the key of each run that ends."""
    tag = str(variant)
    size = variant.head_dim
    angle_bytes = 8 * variant.rotary_pairs

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(IndexArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for index in range(start, stop):
            row = read(Row, args.rows + index * ROW_BYTES)
            angles = args.angles + row.position * angle_bytes
            for head in range(args.heads):
                query = args.queries + index * args.query_stride + 4 * head * size
                rotate_head(tag, query, angles, 0)
            if (row.position + 1) % args.run == 0:
                key = _cached_key(args, row, row.position // args.run, 4 * size)
                for column in range(size):
                    float32s(key)[column] = float32s(args.keys + index * args.key_stride)[column]
                rotate_head(tag, key, angles - (args.run - 1) * angle_bytes, 0)

    return kernel


@microkernel
def score_run(e: Emitter, variant: Variant, queries: Pointer, heads: Int, key: Pointer) -> Float:
    size = variant.head_dim
    values = key.load(F32, size)
    total = Variable(e.constant(F32, 0.0))
    with e.loop(0, heads * (4 * size), 4 * size) as at:
        product = ((queries + at).load(F32, size) * values).total()
        total.set(total.get() + product.at_least(0.0))
    return total.get()


def pick_runs(variant: Variant) -> Kernel:
    """Build the kernel that picks. Its scratch memory holds the picks, and a score for each run."""
    tag = str(variant)
    key_bytes = 4 * variant.head_dim

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(IndexArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        scores = scratch + args.stride
        for index in range(start, stop):
            row = read(Row, args.rows + index * ROW_BYTES)
            output = float32s(args.output + index * args.stride)
            runs = (row.position + 1) // args.run
            if runs <= args.pick_count:
                for number in range(args.pick_count):
                    output[number] = number if number < runs else -1
                continue

            queries = args.queries + index * args.query_stride
            for run in range(runs):
                key = _cached_key(args, row, run, key_bytes)
                float32s(scores)[run] = score_run(tag, queries, args.heads, key)
            padded = round_up(runs, ROW_LANES)
            for run in range(runs, padded):
                float32s(scores)[run] = -math.inf
            select_top(tag, scores, padded, args.pick_count, scratch)
            for number in range(args.pick_count):
                output[number] = int32s(scratch)[number]

    return kernel


class PickedArguments(NamedTuple):
    rowset: int
    rows: int
    queries: int
    output: int
    stride: int
    kv_heads: int
    group: int
    picks: int
    picks_stride: int
    run: int
    pick_count: int
    cache: int
    block_stride: int
    table_index: int
    # The size of each of the two lists that follow the workspace, with a number for each page.
    list_bytes: int


@helper
def _list_pages(args: PickedArguments, index: int, masks_at: int, blocks_at: int) -> int:
    """List the block and the mask of each page of which a row sees any, and return their number."""
    row = read(Row, args.rows + index * ROW_BYTES)
    masks = int32s(masks_at)
    pages = row.position // BLOCK_SIZE + 1
    for page in range(pages):
        masks[page] = 0
    picks = float32s(args.picks + index * args.picks_stride)
    for number in range(args.pick_count):
        if picks[number] >= 0:
            page, in_page = divmod(int(picks[number]) * args.run, BLOCK_SIZE)
            masks[page] |= ((1 << args.run) - 1) << in_page
    unfinished = (row.position + 1) % args.run
    masks[pages - 1] |= ((1 << unfinished) - 1) << (row.position + 1 - unfinished) % BLOCK_SIZE

    table = int32s(int64s(row.block_tables)[args.table_index])
    listed = 0
    for page in range(pages):
        if masks[page]:
            masks[listed] = masks[page]
            int32s(blocks_at)[listed] = table[page]
            listed += 1
    return listed


def attend_to_picks(variant: Variant) -> Kernel:
    tag = str(variant)
    space = workspace_of(variant)
    most_queries = BUNDLE_TILES * space.tile_rows

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PickedArguments, arguments)
        masks = scratch + space.size
        blocks = masks + args.list_bytes
        start, stop = share(row_count(args.rowset) * args.kv_heads, task, tasks)
        for unit in range(start, stop):
            kv_head, index = divmod(unit, row_count(args.rowset))
            positions = _list_pages(args, index, masks, blocks) * BLOCK_SIZE
            offset = index * args.stride + kv_head * args.group * space.head_bytes
            for first_query in range(0, args.group, most_queries):
                bundle = Bundle(
                    queries=args.queries + offset,
                    query_stride=args.stride,
                    output=args.output + offset,
                    stride=args.stride,
                    group=args.group,
                    first_query=first_query,
                    query_count=min(most_queries, args.group - first_query),
                    sinks=0,
                    first_position=positions - 1,
                    last_position=positions - 1,
                    causal=1,
                    window=positions,
                    cache=args.cache + kv_head * space.page_bytes,
                    block_table=blocks,
                    block_stride=args.block_stride,
                    cap=0.0,
                    bias=0,
                    bias_reach=0,
                    masks=masks,
                    rows=0,
                    earliest=0,
                )
                attend(tag, space, bundle, UNSTAGED, scratch)

    return kernel
