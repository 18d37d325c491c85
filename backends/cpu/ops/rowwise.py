"""The ops that treat each row alone."""

from __future__ import annotations

from collections.abc import Callable

from backends.cpu.kernels import rowwise as kernels
from backends.cpu.kernels.batch import Row
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.ops.recorder import BYTES_PER_NS, DecoderRecorder, Recorder, Reduction
from backends.cpu.program import ONE_TASK, Cost
from backends.cpu.rows import Rows
from backends.cpu.weights import row_stride
from backends.models import ops


def embed(recorder: DecoderRecorder, op: ops.Embed) -> Rows:
    table = recorder.weights.matrix(op.table)
    rowset = recorder.batch.rowset
    output = recorder.new(op.width, rowset)
    arguments = kernels.EmbedArguments(
        rowset=rowset.address,
        indices=recorder.batch.rows.address + 8 * Row._fields.index(op.by),
        weights=table.address,
        panel_bytes=table.panel_bytes,
        blocks=table.blocks,
        output=output.address,
        stride=output.stride,
    )
    recorder.program.call(
        kernels.embed,
        Variant(recorder.isa, table.layout),
        arguments,
        rowset.units,
        Cost(table.panel_bytes / BYTES_PER_NS),
        reads=[recorder.batch.rows],
        writes=[output.buffer],
    )
    return output


def given_rows(recorder: DecoderRecorder, op: ops.Input) -> Rows:
    recorder.inputs[op.name] = _filled_by_python(recorder, op)
    return recorder.inputs[op.name]


def embed_ngrams(recorder: DecoderRecorder, op: ops.NgramEmbed) -> Rows:
    rows = _filled_by_python(recorder, op)
    recorder.ngrams.append((op.table, rows.as_array()))
    return rows


def _filled_by_python(recorder: DecoderRecorder, op: ops.Op) -> Rows:
    rowset = recorder.batch.rowset
    buffer = recorder.program.buffer(rowset.capacity * row_stride(op.width), reusable=False)
    return Rows(buffer, op.width, rowset)


def apply_features(recorder: DecoderRecorder, op: ops.ApplyFeatures, source: Rows) -> Rows:
    rows = recorder.writable(op.source, source)
    arguments = kernels.FeatureArguments(
        rows.rowset.address,
        recorder.batch.rows.address,
        op.level,
        rows.address,
        rows.stride,
        rows.width,
    )
    recorder.program.call(
        kernels.apply_features,
        Variant(recorder.isa),
        arguments,
        rows.rowset.units,
        ONE_TASK,
        writes=[rows.buffer],
    )
    return rows


def norm(recorder: Recorder, op: ops.RmsNorm, source: Rows) -> Rows:
    return _normed(
        recorder,
        op,
        kernels.norm,
        Variant(recorder.isa),
        source,
        recorder.new(op.width, source.rowset),
    )


def layer_norm(recorder: Recorder, op: ops.LayerNorm, source: Rows) -> Rows:
    output = recorder.new(op.width, source.rowset)
    return _normed(recorder, op, kernels.layer_norm, Variant(recorder.isa), source, output)


def norm_heads(recorder: Recorder, op: ops.HeadNorm, source: Rows) -> Rows:
    output = recorder.new(op.width, source.rowset, fills_padding=False)
    variant = Variant(recorder.isa, head_dim=op.weight.shape[0])
    return _normed(recorder, op, kernels.norm_heads, variant, source, output)


def _normed(
    recorder: Recorder,
    op: ops.RmsNorm | ops.LayerNorm | ops.HeadNorm,
    kernel: Callable[[Variant], Kernel],
    variant: Variant,
    source: Rows,
    output: Rows,
) -> Rows:
    arguments = kernels.NormArguments(
        rowset=source.rowset.address,
        source=source.address,
        source_rows=source.order,
        weight=recorder.weights.vector(*op.tensors),
        output=output.address,
        stride=source.stride,
        width=source.width,
        epsilon=op.epsilon,
    )
    return recorder.row_by_row(kernel, variant, arguments, [source], output)


def sum_over_ranks(recorder: DecoderRecorder, op: ops.SumOverRanks, source: Rows) -> Rows:
    rows = recorder.writable(op.source, source)
    after = len(recorder.program.instructions)
    recorder.reductions.append(Reduction(after, rows.address, rows.stride, rows.rowset))
    return rows
