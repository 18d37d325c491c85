"""The ops that work on the equal parts of a row, or move its columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from backends.cpu.kernels import parts as kernels
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import Rows
from backends.models import ops


def columns(recorder: Recorder, op: ops.Columns, source: Rows) -> Rows:
    order = recorder.program.arena.keep(op.order.tobytes())
    return _record(recorder, op, kernels.columns, 1, [source], other=order, other_size=op.width)


def concat(recorder: Recorder, op: ops.Concat, left: Rows, right: Rows) -> Rows:
    return _record(recorder, op, kernels.concat, op.parts, [left, right])


def add_parts(recorder: Recorder, op: ops.AddParts, source: Rows) -> Rows:
    return _record(recorder, op, kernels.add_parts, op.parts, [source])


def part_totals(recorder: Recorder, op: ops.PartTotals, source: Rows) -> Rows:
    return _record(recorder, op, kernels.part_totals, op.parts, [source])


def row_gate(recorder: Recorder, op: ops.RowGate, source: Rows, gate: Rows) -> Rows:
    return _record(recorder, op, kernels.gate_parts, gate.width, [source, gate])


def part_norm(recorder: Recorder, op: ops.PartNorm, source: Rows) -> Rows:
    weight = recorder.weights.vector(op.weight)
    return _record(
        recorder, op, kernels.norm_parts, op.parts, [source], other=weight, epsilon=op.epsilon
    )


def _record(
    recorder: Recorder,
    op: ops.Op,
    kernel: Callable[[Variant], Kernel],
    parts: int,
    given: list[Rows],
    **more: Any,
) -> Rows:
    sources = list(map(recorder.in_order, given))
    source, *others = sources
    output = recorder.new(op.width, source.rowset, fills_padding=False)
    arguments = kernels.PartArguments(
        rowset=source.rowset.address,
        source=source.address,
        source_stride=source.stride,
        output=output.address,
        output_stride=output.stride,
        parts=parts,
        size=source.width // parts,
        **more,
    )
    for other in others:
        size = other.width // parts
        arguments = arguments._replace(
            other=other.address, other_stride=other.stride, other_size=size
        )
    return recorder.row_by_row(kernel, Variant(recorder.isa), arguments, sources, output)
