"""The ops of an encoder. Its program is recorded for one run, so a row set is always full."""

from __future__ import annotations

import numpy as np

from backends.cpu.kernels import encoding as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.kernels.workspace import workspace_of
from backends.cpu.ops.recorder import Recorder
from backends.cpu.program import Cost
from backends.cpu.rows import Rows, fixed_rowset
from backends.models import ops
from scheduler.arithmetic import ceil_div
from scheduler.config import BLOCK_SIZE

_PRODUCTS_PER_NS = 50


def attend(
    recorder: Recorder,
    op: ops.FullAttention,
    queries: Rows,
    keys: Rows,
    values: Rows,
    angles: Rows | None = None,
    windows: Rows | None = None,
) -> Rows:
    queries = recorder.writable(op.queries, queries)
    keys = recorder.writable(op.keys, keys)
    rowset = queries.rowset
    variant = Variant(recorder.isa, head_dim=op.head_dim, rotary_pairs=op.head_dim // 2)
    page_count = ceil_div(rowset.capacity, BLOCK_SIZE)
    page_bytes = variant.page_format.page_bytes
    pages = recorder.program.buffer(op.heads * page_count * page_bytes)
    output = recorder.new(op.width, rowset, fills_padding=False)
    arguments = kernels.FullAttentionArguments(
        rowset=rowset.address,
        queries=queries.address,
        keys=keys.address,
        values=values.address,
        output=output.address,
        stride=output.stride,
        angles=angles.address if angles else 0,
        angle_stride=angles.stride if angles else 0,
        heads=op.heads,
        scale=op.scale,
        pages=pages.address,
        page_count=page_count,
        page_table=recorder.program.arena.keep(np.arange(page_count, dtype=np.int32).tobytes()),
        zeros=recorder.zeros,
        windows=windows.address if windows else 0,
        window_stride=windows.stride if windows else 0,
    )
    recorder.program.call(
        kernels.fill_pages,
        variant,
        arguments,
        rowset.units,
        Cost(unit_ns=op.width),
        reads=[values.buffer, angles.buffer] if angles else [values.buffer],
        writes=[queries.buffer, keys.buffer, pages],
    )
    recorder.need_scratch(workspace_of(variant).size)
    products_per_row = 2 * rowset.capacity * op.width
    recorder.program.call(
        kernels.attend_to_all,
        variant,
        arguments,
        rowset.units,
        Cost(unit_ns=products_per_row / _PRODUCTS_PER_NS, tasks_per_unit=op.heads),
        reads=[queries.buffer, pages, *(windows.buffers if windows else ())],
        writes=[output.buffer],
    )
    return output


def merge_rows(recorder: Recorder, op: ops.MergeRows, source: Rows) -> Rows:
    rowset = fixed_rowset(recorder.program, recorder.isa, source.rowset.capacity // op.count)
    output = recorder.new(op.width, rowset, fills_padding=False)
    arguments = kernels.MergeArguments(
        rowset=rowset.address,
        source=source.address,
        source_stride=source.stride,
        source_width=source.width,
        merged=op.count,
        output=output.address,
        stride=output.stride,
    )
    return recorder.row_by_row(
        kernels.merge_rows, Variant(recorder.isa), arguments, [source], output
    )


def look_up(recorder: Recorder, op: ops.LookUp, numbers: Rows) -> Rows:
    table = recorder.weights.matrix(op.table)
    output = recorder.new(op.width, numbers.rowset)
    arguments = kernels.LookUpArguments(
        rowset=numbers.rowset.address,
        numbers=numbers.address,
        number_stride=numbers.stride,
        last=table.outputs - 1,
        weights=table.address,
        panel_bytes=table.panel_bytes,
        blocks=table.blocks,
        output=output.address,
        stride=output.stride,
    )
    variant = Variant(recorder.isa, table.layout)
    return recorder.row_by_row(kernels.look_up, variant, arguments, [numbers], output)


def standardise(recorder: Recorder, op: ops.Standardise, source: Rows) -> Rows:
    source = recorder.in_order(source)
    output = recorder.new(op.width, source.rowset)
    arguments = kernels.StandardiseArguments(
        rowset=source.rowset.address,
        source=source.address,
        output=output.address,
        stride=output.stride,
        mean=recorder.weights.vector(op.mean),
        scale=recorder.weights.vector(op.scale),
    )
    return recorder.row_by_row(
        kernels.standardise, Variant(recorder.isa), arguments, [source], output
    )
