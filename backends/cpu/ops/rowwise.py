"""The ops that treat each row alone."""

from __future__ import annotations

from collections.abc import Callable

from backends.cpu.kernels import rowwise as kernels
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.ops.recorder import BYTES_PER_NS, Recorder, Reduction, rowwise_cost
from backends.cpu.program import ONE_TASK, Cost
from backends.cpu.rows import Rows
from backends.models import ops


def embed(r: Recorder, op: ops.Embed) -> Rows:
    table, rowset = r.matrix(op.table), r.batch.rowset
    output = r.new(op.width, rowset)
    arguments = kernels.EmbedArguments(
        rowset=rowset.address,
        rows=r.batch.rows.address,
        weights=table.address,
        panel_bytes=table.panel_bytes,
        blocks=table.blocks,
        output=output.address,
        stride=output.stride,
    )
    r.program.call(
        kernels.embed,
        Variant(r.isa, table.layout),
        arguments,
        rowset.units,
        Cost(table.panel_bytes / BYTES_PER_NS),
        reads=[r.batch.rows],
        writes=[output.buffer],
    )
    return output


def apply_features(r: Recorder, op: ops.ApplyFeatures, source: Rows) -> Rows:
    rows = r.writable(op.source, source)
    arguments = kernels.FeatureArguments(
        rows.rowset.address, r.batch.rows.address, op.level, rows.address, rows.stride, rows.width
    )
    r.program.call(
        kernels.apply_features,
        Variant(r.isa),
        arguments,
        rows.rowset.units,
        ONE_TASK,
        writes=[rows.buffer],
    )
    return rows


def norm(r: Recorder, op: ops.Norm, source: Rows) -> Rows:
    output = r.new(op.width, source.rowset)
    arguments = kernels.NormArguments(
        rowset=source.rowset.address,
        source=source.address,
        source_rows=source.order,
        weight=r.weights.vector(op.weight),
        output=output.address,
        stride=source.stride,
        width=source.width,
        epsilon=op.epsilon,
    )
    r.program.call(
        kernels.norm,
        Variant(r.isa),
        arguments,
        source.rowset.units,
        rowwise_cost(source),
        reads=source.buffers,
        writes=[output.buffer],
    )
    return output


def add(r: Recorder, op: ops.Add, left: Rows, right: Rows) -> Rows:
    return _pairwise(r, kernels.add, left, right)


def gate(r: Recorder, op: ops.Gate, gate: Rows, up: Rows) -> Rows:
    return _pairwise(r, kernels.gate, gate, up)


def _pairwise(r: Recorder, kernel: Callable[[Variant], Kernel], left: Rows, right: Rows) -> Rows:
    left, right = r.in_order(left), r.in_order(right)
    output = r.new(left.width, left.rowset)
    arguments = kernels.PairArguments(
        left.rowset.address, left.address, right.address, output.address, left.stride
    )
    r.program.call(
        kernel,
        Variant(r.isa),
        arguments,
        left.rowset.units,
        rowwise_cost(left),
        reads=[*left.buffers, *right.buffers],
        writes=[output.buffer],
    )
    return output


def sum_over_ranks(r: Recorder, op: ops.SumOverRanks, source: Rows) -> Rows:
    rows = r.writable(op.source, source)
    after = len(r.program.instructions)
    r.reductions.append(Reduction(after, rows.address, rows.stride, rows.rowset))
    return rows
