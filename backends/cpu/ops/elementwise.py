"""The ops that treat each value alone."""

from __future__ import annotations

from backends.cpu.kernels import elementwise as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import Rows
from backends.models import ops


def add(recorder: Recorder, op: ops.Add, left: Rows, right: Rows) -> Rows:
    return _pairwise(recorder, "add", [left, right])


def gate(recorder: Recorder, op: ops.Gate, gate: Rows, up: Rows) -> Rows:
    return _pairwise(
        recorder, op.activation.name, [gate, up], op.activation.slope, op.activation.limit
    )


def gelu(recorder: Recorder, op: ops.Gelu, source: Rows) -> Rows:
    return _pairwise(recorder, "tanh_gelu" if op.approximate else "exact_gelu", [source])


def sigmoid(recorder: Recorder, op: ops.Sigmoid, source: Rows) -> Rows:
    source = recorder.in_order(source)
    output = recorder.new(op.width, source.rowset, fills_padding=False)
    arguments = kernels.SigmoidArguments(
        source.rowset.address, source.address, output.address, output.stride, op.width
    )
    return recorder.row_by_row(kernels.sigmoid, Variant(recorder.isa), arguments, [source], output)


def scale(recorder: Recorder, op: ops.Scale, source: Rows) -> Rows:
    return _pairwise(recorder, "scale", [source], factor=op.factor)


def cap(recorder: Recorder, op: ops.SoftCap, source: Rows) -> Rows:
    return _pairwise(recorder, "cap", [source], limit=op.cap)


def clamp(recorder: Recorder, op: ops.Clamp, source: Rows) -> Rows:
    return _pairwise(recorder, "clamp", [source], factor=op.low, limit=op.high)


def signed_root(recorder: Recorder, op: ops.SignedRoot, source: Rows) -> Rows:
    return _pairwise(recorder, "signed_root", [source], limit=op.least)


def _pairwise(
    recorder: Recorder, function: str, given: list[Rows], factor: float = 1, limit: float = 0
) -> Rows:
    sources = list(map(recorder.in_order, given))
    left = sources[0]
    right = sources[-1]
    output = recorder.new(left.width, left.rowset)
    arguments = kernels.PairArguments(
        left.rowset.address, left.address, right.address, output.address, left.stride, factor, limit
    )
    return recorder.row_by_row(
        kernels.pairwise, Variant(recorder.isa, function=function), arguments, sources, output
    )
