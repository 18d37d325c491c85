"""The ops that treat each value alone."""

from __future__ import annotations

from backends.cpu.kernels import elementwise as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import Rows
from backends.models import ops


def add(r: Recorder, op: ops.Add, left: Rows, right: Rows) -> Rows:
    return _pairwise(r, "add", [left, right])


def gate(r: Recorder, op: ops.Gate, gate: Rows, up: Rows) -> Rows:
    return _pairwise(r, op.activation.name, [gate, up], op.activation.slope, op.activation.limit)


def gelu(r: Recorder, op: ops.Gelu, source: Rows) -> Rows:
    return _pairwise(r, "lone_gelu" if op.approximate else "exact_gelu", [source])


def sigmoid(r: Recorder, op: ops.Sigmoid, source: Rows) -> Rows:
    source = r.in_order(source)
    output = r.new(op.width, source.rowset, fills_padding=False)
    arguments = kernels.SigmoidArguments(
        source.rowset.address, source.address, output.address, output.stride, op.width
    )
    return r.row_by_row(kernels.sigmoid, Variant(r.isa), arguments, [source], output)


def scale(r: Recorder, op: ops.Scale, source: Rows) -> Rows:
    return _pairwise(r, "scale", [source], factor=op.factor)


def cap(r: Recorder, op: ops.SoftCap, source: Rows) -> Rows:
    return _pairwise(r, "cap", [source], limit=op.cap)


def weigh(r: Recorder, op: ops.RowGate, source: Rows, gate: Rows) -> Rows:
    source, gate = r.in_order(source), r.in_order(gate)
    output = r.new(op.width, source.rowset)
    arguments = kernels.WeighArguments(
        source.rowset.address,
        source.address,
        gate.address,
        gate.stride,
        output.address,
        output.stride,
    )
    return r.row_by_row(kernels.weigh, Variant(r.isa), arguments, [source, gate], output)


def _pairwise(
    r: Recorder, form: str, given: list[Rows], factor: float = 1, limit: float = 0
) -> Rows:
    sources = list(map(r.in_order, given))
    left, right = sources[0], sources[-1]
    output = r.new(left.width, left.rowset)
    arguments = kernels.PairArguments(
        left.rowset.address, left.address, right.address, output.address, left.stride, factor, limit
    )
    return r.row_by_row(kernels.pairwise, Variant(r.isa, form=form), arguments, sources, output)
