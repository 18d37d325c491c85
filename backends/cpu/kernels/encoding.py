"""Kernels of an encoder: attention over all rows, the merging of rows, and a few small ones.

Attention first writes the keys and values to temporary pages, one head after another. It
then goes through the same stages as attention from the KV cache.
"""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.bundles import UNSTAGED, Bundle, attend
from backends.cpu.kernels.jit import Kernel, Variant, helper
from backends.cpu.kernels.memory import float32s, read, share
from backends.cpu.kernels.rope import rotate_head, scale_head, write_page
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.rowwise import widen_column
from backends.cpu.kernels.workspace import BUNDLE_TILES, workspace_of
from scheduler.config import BLOCK_SIZE


class FullAttentionArguments(NamedTuple):
    rowset: int
    queries: int
    keys: int
    values: int
    output: int
    stride: int  # Of all four.
    angles: int  # 0 for no rotation.
    angle_stride: int
    heads: int
    scale: float
    pages: int  # [head, page]
    page_count: int  # Of one head.
    page_table: int  # The numbers from 0 to `page_count`, since the stages look pages up.
    zeros: int
    windows: int  # 0 if every row sees all rows.
    window_stride: int


def fill_pages(variant: Variant) -> Kernel:
    """Build the kernel that rotates queries and keys in place, and pages the keys and values."""
    tag = str(variant)
    head_bytes = 4 * variant.head_dim
    page_bytes = variant.page_format.page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(FullAttentionArguments, arguments)
        rows = row_count(args.rowset)
        start, stop = share(args.page_count, task, tasks)
        for row in range(start * BLOCK_SIZE, stop * BLOCK_SIZE):
            page_number, position = divmod(row, BLOCK_SIZE)
            for head in range(args.heads):
                page = args.pages + (head * args.page_count + page_number) * page_bytes
                if row >= rows:
                    # The rest of the last page gets no weight, but must be finite.
                    write_page(tag, args.zeros, args.zeros, page, position)
                    continue
                offset = row * args.stride + head * head_bytes
                if args.angles:
                    angles = args.angles + row * args.angle_stride
                    rotate_head(tag, args.queries + offset, angles, 0)
                    rotate_head(tag, args.keys + offset, angles, 0)
                scale_head(tag, args.queries + offset, args.scale)
                write_page(tag, args.keys + offset, args.values + offset, page, position)

    return kernel


@helper
def _window_of(args: FullAttentionArguments, row: int, rows: int) -> tuple[int, int]:
    """Return the first and the last row that a row sees."""
    if not args.windows:
        return 0, rows - 1
    bounds = float32s(args.windows + row * args.window_stride)
    # Whatever the input holds, the window has this row, and none that is missing.
    return min(max(int(bounds[0]), 0), row), min(max(int(bounds[1]), row), rows - 1)


def attend_to_all(variant: Variant) -> Kernel:
    """Build the kernel in which each bundle of one head's queries attends to all of its pages."""
    tag = str(variant)
    space = workspace_of(variant)
    most_queries = BUNDLE_TILES * space.tile_rows

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(FullAttentionArguments, arguments)
        rows = row_count(args.rowset)
        bundles = (rows + most_queries - 1) // most_queries
        start, stop = share(args.heads * bundles, task, tasks)
        for unit in range(start, stop):
            head, number = divmod(unit, bundles)
            first_query = number * most_queries
            end = min(first_query + most_queries, rows)
            while first_query < end:
                earliest, last = _window_of(args, first_query, rows)
                count = min(end, last + 1) - first_query
                bundle = Bundle(
                    queries=args.queries + head * space.head_bytes,
                    query_stride=args.stride,
                    output=args.output + head * space.head_bytes,
                    stride=args.stride,
                    group=1,
                    first_query=first_query,
                    query_count=count,
                    sinks=0,
                    first_position=0,
                    last_position=last,
                    causal=False,
                    window=rows,
                    cache=args.pages + head * args.page_count * space.page_bytes,
                    block_table=args.page_table,
                    block_stride=space.page_bytes,
                    cap=0.0,
                    bias=0,
                    bias_reach=0,
                    masks=0,
                    rows=0,
                    earliest=earliest,
                )
                attend(tag, space, bundle, UNSTAGED, scratch)
                first_query += count

    return kernel


class MergeArguments(NamedTuple):
    rowset: int  # Of the merged rows.
    source: int
    source_stride: int
    source_width: int
    merged: int  # How many source rows make one.
    output: int
    stride: int


def merge_rows(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(MergeArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            for part in range(args.merged):
                source = float32s(args.source + (row * args.merged + part) * args.source_stride)
                output = float32s(args.output + row * args.stride + 4 * part * args.source_width)
                for column in range(args.source_width):
                    output[column] = source[column]

    return kernel


class LookUpArguments(NamedTuple):
    rowset: int
    numbers: int
    number_stride: int
    last: int  # The number of the table's last row.
    weights: int
    panel_bytes: int
    blocks: int
    output: int
    stride: int


def look_up(variant: Variant) -> Kernel:
    tag = str(variant)
    width = variant.isa.panel_width

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(LookUpArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            number = int(float32s(args.numbers + row * args.number_stride)[0])
            panel, column = divmod(min(max(number, 0), args.last), width)
            output = args.output + row * args.stride
            widen_column(tag, args.weights + panel * args.panel_bytes, column, args.blocks, output)

    return kernel


class StandardiseArguments(NamedTuple):
    rowset: int
    source: int
    output: int
    stride: int
    mean: int
    scale: int


def standardise(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(StandardiseArguments, arguments)
        mean = float32s(args.mean)
        scale = float32s(args.scale)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            source = float32s(args.source + row * args.stride)
            output = float32s(args.output + row * args.stride)
            for column in range(args.stride // 4):
                output[column] = (source[column] - mean[column]) * scale[column]

    return kernel
