"""Kernels of an encoder: attention over all rows, and the merging of rows.

Attention first writes the keys and values to temporary float16 pages, one head after another. It
then goes through the same three stages as attention from the KV cache.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from backends.cpu.kernels.attention_stages import mix_values, score_pages, softmax_weights
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.kernels.memory import float32s, int64s, read, share
from backends.cpu.kernels.pages import pages_of
from backends.cpu.kernels.rope import finish_query, rotate_head, write_page
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.workspace import FACTORS_AT, SCORES_AT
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
    score_stride: int


def fill_pages(variant: Variant) -> Kernel:
    """Build the kernel that rotates queries and keys in place, and pages the keys and values."""
    tag = str(variant)
    head_bytes = 4 * variant.head_dim
    page_bytes = pages_of(variant.head_dim, variant.cache_bits).page_bytes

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
                finish_query(tag, args.queries + offset, args.scale)
                write_page(tag, args.keys + offset, args.values + offset, page, position)

    return kernel


def attend_to_all(variant: Variant) -> Kernel:
    """Build the kernel in which each tile of one head's queries attends to all of its pages."""
    tag = str(variant)
    head_dim = variant.head_dim
    tile_rows = variant.isa.attention_rows
    page_bytes = pages_of(head_dim, variant.cache_bits).page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(FullAttentionArguments, arguments)
        rows = row_count(args.rowset)
        tiles = (rows + tile_rows - 1) // tile_rows
        start, stop = share(args.heads * tiles, task, tasks)
        for unit in range(start, stop):
            head, tile = divmod(unit, tiles)
            first_row = tile * tile_rows
            count = min(tile_rows, rows - first_row)
            pages = args.pages + head * args.page_count * page_bytes
            for query in range(count):
                int64s(scratch)[query] = (first_row + query) * args.stride + 4 * head * head_dim
            score_pages(
                tag,
                count,
                args.queries,
                scratch,
                args.score_stride,
                pages,
                args.page_table,
                page_bytes,
                0,
                args.page_count,
                tiles,
            )
            for query in range(count):
                float32s(scratch + FACTORS_AT)[query] = softmax_weights(
                    tag,
                    scratch + SCORES_AT + query * args.score_stride,
                    pages,
                    args.page_table,
                    page_bytes,
                    0,
                    args.page_count,
                    0,
                    rows - 1,
                    -math.inf,  # No sink.
                )
            mix_values(
                tag,
                count,
                args.output,
                scratch,
                args.score_stride,
                pages,
                args.page_table,
                page_bytes,
                0,
                args.page_count,
                0,
                head_dim,
                False,  # It resumes no earlier sums,
                True,  # and finishes these.
            )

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
