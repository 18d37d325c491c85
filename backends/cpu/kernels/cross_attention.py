"""Attention to an encoder's rows, whose pages lie in a slot as [head, page]."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.bundles import UNSTAGED, Bundle, attend
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.kernels.memory import int64s, read, share
from backends.cpu.kernels.rope import write_page
from backends.cpu.kernels.workspace import BUNDLE_TILES, workspace_of
from scheduler.config import BLOCK_SIZE


class WriteArguments(NamedTuple):
    keys: int
    values: int
    stride: int  # Of both.
    length: int
    heads: int
    pages: int
    page_count: int  # Of one head.


def write_pages(variant: Variant) -> Kernel:
    tag = str(variant)
    head_bytes = 4 * variant.head_dim
    page_bytes = variant.page_format.page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(WriteArguments, arguments)
        for row in range(args.length):
            page_number, position = divmod(row, BLOCK_SIZE)
            for head in range(args.heads):
                page = args.pages + (head * args.page_count + page_number) * page_bytes
                offset = row * args.stride + head * head_bytes
                write_page(tag, args.keys + offset, args.values + offset, page, position)

    return kernel


class Reader(NamedTuple):
    """The rows of one slice, and the slot that they attend to."""

    first_row: int
    rows: int
    slot: int


READER_BYTES = 8 * len(Reader._fields)


class CrossAttentionArguments(NamedTuple):
    reader_count: int  # Its address.
    readers: int
    queries: int
    output: int
    stride: int  # Of both.
    heads: int
    length: int
    pages: int  # The layer's, in the first slot.
    slot_stride: int
    page_count: int
    page_table: int  # The numbers from 0 to `page_count`.


def cross_attention(variant: Variant) -> Kernel:
    tag = str(variant)
    space = workspace_of(variant)
    most_queries = BUNDLE_TILES * space.tile_rows

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(CrossAttentionArguments, arguments)
        start, stop = share(int64s(args.reader_count)[0] * args.heads, task, tasks)
        for unit in range(start, stop):
            number, head = divmod(unit, args.heads)
            reader = read(Reader, args.readers + number * READER_BYTES)
            offset = reader.first_row * args.stride + head * space.head_bytes
            pages = args.pages + reader.slot * args.slot_stride
            for first_query in range(0, reader.rows, most_queries):
                bundle = Bundle(
                    queries=args.queries + offset,
                    query_stride=args.stride,
                    output=args.output + offset,
                    stride=args.stride,
                    group=1,
                    first_query=first_query,
                    query_count=min(most_queries, reader.rows - first_query),
                    sinks=0,
                    first_position=0,
                    last_position=args.length - 1,
                    causal=False,
                    window=args.length + reader.rows,
                    cache=pages + head * args.page_count * space.page_bytes,
                    block_table=args.page_table,
                    block_stride=space.page_bytes,
                    cap=0.0,
                    bias=0,
                    bias_reach=0,
                    masks=0,
                    rows=0,
                    earliest=0,
                )
                attend(tag, space, bundle, UNSTAGED, scratch)

    return kernel
