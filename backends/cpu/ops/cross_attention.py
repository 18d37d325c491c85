"""Attention to the keys and values that an encoder has left in the cross cache."""

from __future__ import annotations

import numpy as np

from backends.cpu.arena import address
from backends.cpu.cross_cache import page_count
from backends.cpu.kernels import cross_attention as kernels
from backends.cpu.kernels.workspace import workspace_of
from backends.cpu.ops.recorder import DecoderRecorder
from backends.cpu.program import Cost
from backends.cpu.rows import Rows
from backends.models import ops


def attend(recorder: DecoderRecorder, op: ops.CrossAttention, queries: Rows) -> Rows:
    batch = recorder.cross_batch
    assert batch is not None
    batch.queries[op.index] = queries
    pages = page_count(op)
    output = recorder.new(op.width, queries.rowset, fills_padding=False)
    arguments = kernels.CrossAttentionArguments(
        reader_count=address(batch.count),
        readers=address(batch.readers),
        queries=queries.address,
        output=output.address,
        stride=output.stride,
        heads=op.heads,
        length=op.length,
        pages=batch.cache.address_of(op),
        slot_stride=batch.cache.slot_stride,
        page_count=pages,
        page_table=recorder.program.arena.keep(np.arange(pages, dtype=np.int32).tobytes()),
    )
    variant = batch.cache.variant(op)
    recorder.need_scratch(workspace_of(variant).size)
    recorder.program.call(
        kernels.cross_attention,
        variant,
        arguments,
        address(batch.count),
        Cost.long(op.heads),
        reads=[queries.buffer],
        writes=[output.buffer],
    )
    return output
