"""Before attention: QK norm and rotary positions, then keys and values go into the cache."""

from __future__ import annotations

from typing import NamedTuple

from backends.cpu.kernels.batch import ROW_BYTES, Row
from backends.cpu.kernels.jit import Kernel, Variant, microkernel
from backends.cpu.kernels.memory import float32s, int32s, int64s, read, share
from backends.cpu.kernels.pages import pages_of
from backends.cpu.kernels.rowset import row_count
from backends.cpu.kernels.rowwise import normalise_head
from backends.cpu.kernels.vector import F32, Emitter, Float, Int, Pointer
from scheduler.config import BLOCK_SIZE


@microkernel
def rotate_head(e: Emitter, variant: Variant, head: Pointer, angles: Pointer, gap: Int) -> None:
    """The variant's form is the number of pairs that turn."""
    pairs = int(variant.form)
    others = head + (gap + pairs) * 4
    first, second = head.load(F32, pairs), others.load(F32, pairs)
    cos, sin = angles.load(F32, pairs), (angles + 4 * pairs).load(F32, pairs)
    head.store(first * cos - second * sin)
    others.store(second * cos + first * sin)


@microkernel
def finish_query(e: Emitter, variant: Variant, head: Pointer, scale: Float) -> None:
    size = variant.head_dim
    pages_of(size, variant.cache_bits).write_query(head.load(F32, size) * scale, head)


@microkernel
def write_page(
    e: Emitter, variant: Variant, key: Pointer, value: Pointer, page: Pointer, slot: Int
) -> None:
    size = variant.head_dim
    pages_of(size, variant.cache_bits).write(key.load(F32, size), value.load(F32, size), page, slot)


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
    tag, head_bytes, angle_bytes = str(variant), 4 * variant.head_dim, 8 * int(variant.form)
    page_size = pages_of(variant.head_dim, variant.cache_bits).page_bytes

    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        a = read(RopeArguments, arguments)
        start, stop = share(row_count(a.rowset), task, tasks)
        for index in range(start, stop):
            row = read(Row, a.rows + index * ROW_BYTES)
            angles = (row.angles or a.angles) + row.rope_position * angle_bytes
            scale = a.scale * float32s(a.growth)[row.position] if a.growth else a.scale
            for head in range(a.heads):
                query = a.queries + index * a.query_stride + head * head_bytes
                if a.query_norm:
                    normalise_head(tag, query, a.query_norm, query, a.epsilon)
                if a.angles:
                    rotate_head(tag, query, angles, a.gap)
                finish_query(tag, query, scale)
            table = int32s(int64s(row.block_tables)[a.table_index])
            block = a.cache + table[row.position // BLOCK_SIZE] * a.block_stride
            for head in range(a.kv_heads):
                at = index * a.key_stride + head * head_bytes
                if a.key_norm:
                    normalise_head(tag, a.keys + at, a.key_norm, a.keys + at, a.epsilon)
                if a.angles:
                    rotate_head(tag, a.keys + at, angles, a.gap)
                page = block + head * page_size
                write_page(tag, a.keys + at, a.values + at, page, row.position % BLOCK_SIZE)

    return kernel
