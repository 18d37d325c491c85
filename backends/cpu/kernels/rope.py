"""Before attention: QK norm and rotary positions, then keys and values go into the cache."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, Row
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, int32s, int64s, read, share
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.rowwise import rms_norm_head
from backends.cpu.kernels.vector import F32, Emitter, Float, Int, Pointer
from scheduler.config import BLOCK_SIZE


@microkernel
def rotate_head(e: Emitter, variant: Variant, head: Pointer, angles: Pointer, gap: Int) -> None:
    """Turn the head's pairs in place. `angles` has the cosines, then the sines."""
    pairs = variant.rotary_pairs
    others = head + (gap + pairs) * 4
    first = head.load(F32, pairs)
    second = others.load(F32, pairs)
    cos = angles.load(F32, pairs)
    sin = (angles + 4 * pairs).load(F32, pairs)
    head.store(first * cos - second * sin)
    others.store(second * cos + first * sin)


@microkernel
def scale_head(e: Emitter, variant: Variant, head: Pointer, scale: Float) -> None:
    head.store(head.load(F32, variant.head_dim) * scale)


@microkernel
def write_page(
    e: Emitter, variant: Variant, key: Pointer, value: Pointer, page: Pointer, in_page: Int
) -> None:
    size = variant.head_dim
    variant.page_format.write(key.load(F32, size), value.load(F32, size), page, in_page)


class RopeArguments(NamedTuple):
    rowset: int
    rows: int
    queries: int
    query_stride: int
    keys: int
    values: int
    key_stride: int
    heads: int
    kv_heads: int  # 0 if the cache has the keys and values already.
    query_norm: int
    key_norm: int
    epsilon: float
    angles: int  # 0 for no rotation.
    gap: int
    scale: float
    growth: int  # A further scale for each position, or 0.
    cache: int
    block_stride: int
    table_index: int


def rope(variant: Variant) -> Kernel:
    tag = str(variant)
    head_bytes = 4 * variant.head_dim
    angle_bytes = 8 * variant.rotary_pairs
    page_bytes = variant.page_format.page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(RopeArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for index in range(start, stop):
            row = read(Row, args.rows + index * ROW_BYTES)
            angles = (row.angles or args.angles) + row.rope_position * angle_bytes
            scale = args.scale * float32s(args.growth)[row.position] if args.growth else args.scale
            for head in range(args.heads):
                query = args.queries + index * args.query_stride + head * head_bytes
                if args.query_norm:
                    rms_norm_head(tag, query, args.query_norm, query, args.epsilon)
                if args.angles:
                    rotate_head(tag, query, angles, args.gap)
                scale_head(tag, query, scale)
            table = int32s(int64s(row.block_tables)[args.table_index])
            block = args.cache + table[row.position // BLOCK_SIZE] * args.block_stride
            for head in range(args.kv_heads):
                offset = index * args.key_stride + head * head_bytes
                if args.key_norm:
                    rms_norm_head(
                        tag, args.keys + offset, args.key_norm, args.keys + offset, args.epsilon
                    )
                if args.angles:
                    rotate_head(tag, args.keys + offset, angles, args.gap)
                page = block + head * page_bytes
                write_page(
                    tag, args.keys + offset, args.values + offset, page, row.position % BLOCK_SIZE
                )

    return kernel
