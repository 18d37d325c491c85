"""Matrix products."""

from __future__ import annotations

from backends.cpu.kernels import activations, matmul, span_matmul
from backends.cpu.kernels.formats import WeightFormat
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.experts import Dispatched
from backends.cpu.ops.recorder import BYTES_PER_NS, DecoderRecorder, Recorder, rowwise_cost
from backends.cpu.program import Buffer, Cost
from backends.cpu.rows import Rows
from backends.models import ops

# A rough speed of one core. It only sizes tasks, and changes no result.
_PRODUCTS_PER_NS = 100


def linear(
    recorder: Recorder, op: ops.Linear | ops.HeadLinear, source: Rows, addend: Rows | None = None
) -> Rows:
    matrix = recorder.weights.matrix(op.matrix)
    copies = source.rowset.copies
    addend = recorder.in_order(addend) if addend else None
    heads = op.heads if isinstance(op, ops.HeadLinear) else 1
    packed = _packed(recorder, source, matrix.layout, matrix.blocks, heads)
    row_bytes = activations.packed_row_bytes(matrix.layout, matrix.blocks)
    # The matrices of all heads lie one after another, like the panels of one.
    panels = heads * matrix.panels
    output = recorder.new(op.width, source.rowset)
    is_stacked = len(op.matrix.stack) > heads
    has_expert_biases = op.matrix.bias and len(op.matrix.bias.shape) > 1
    arguments = matmul.MatmulArguments(
        rowset=source.rowset.address,
        weights=matrix.address,
        panels=panels,
        panel_bytes=matrix.panel_bytes,
        blocks=matrix.blocks,
        activations=packed.address,
        activation_row_bytes=row_bytes,
        bias=matrix.bias or recorder.zeros,
        output=output.address,
        stride=output.stride,
        residual=addend.address if addend else recorder.zeros,
        residual_stride=addend.stride if addend else 0,
        expert_panels=matrix.panels if is_stacked else 0,
        expert_bias_bytes=output.stride if has_expert_biases else 0,
        head_panels=matrix.panels if heads > 1 else 0,
        head_activation_bytes=source.rowset.capacity * row_bytes,
    )
    cost = Cost(
        unit_ns=copies * op.width * matrix.inputs / _PRODUCTS_PER_NS,
        tasks_per_unit=copies * panels,
        fixed_ns=copies * panels * matrix.panel_bytes / BYTES_PER_NS,
    )
    variant = Variant(recorder.isa, matrix.layout)
    takes_spans = matrix.layout.activation_bits == 8
    if takes_spans:
        recorder.need_scratch(span_matmul.scratch_bytes(variant))
    recorder.program.call(
        span_matmul.span_matmul if takes_spans else matmul.matmul,
        variant,
        arguments,
        source.rowset.units,
        cost,
        reads=[packed, addend.buffer] if addend else [packed],
        writes=[output.buffer],
    )
    return output


def adapted_linear(
    recorder: DecoderRecorder, op: ops.Linear, source: Rows, addend: Rows | None = None
) -> Rows:
    """Record a product, and what the adapters of a step's rows add to it."""
    output = linear(recorder, op, source, addend)
    if op.is_adaptable:
        recorder.adapters.record(op.matrix.name, source, output)
    return output


def _packed(
    recorder: Recorder, rows: Rows, layout: WeightFormat, blocks: int, heads: int
) -> Buffer:
    """Return the rows as this format's matmul reads them. Products of one input share them."""
    if (layout, heads) not in rows.packed:
        row_bytes = activations.packed_row_bytes(layout, blocks)
        head_bytes = rows.rowset.capacity * row_bytes
        target = recorder.program.buffer(heads * head_bytes)
        arguments = activations.PackArguments(
            rowset=rows.rowset.address,
            source=rows.address,
            source_stride=rows.stride,
            source_rows=rows.order,
            target=target.address,
            target_row_bytes=row_bytes,
            blocks=blocks,
            heads=heads,
            head_bytes=head_bytes,
        )
        kernel = activations.pack
        reads = list(rows.buffers)
        if isinstance(rows, Dispatched):
            kernel = activations.pack_copies
            copies = rows.rowset.copies // rows.origin.copies
            arguments = arguments._replace(copies=copies, places=rows.places.address)
            reads.append(rows.places)
            recorder.need_scratch(row_bytes)
        recorder.program.call(
            kernel,
            Variant(recorder.isa, layout),
            arguments,
            rows.rowset.units,
            rowwise_cost(rows),
            reads=reads,
            writes=[target],
        )
        rows.packed[layout, heads] = target
    return rows.packed[layout, heads]
