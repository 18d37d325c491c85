"""Sends rows to their experts, and adds up what comes back."""

from __future__ import annotations

from dataclasses import dataclass

from backends.cpu.kernels import experts as kernels
from backends.cpu.kernels.jit import Variant
from backends.cpu.ops.recorder import Recorder, rowwise_cost
from backends.cpu.program import ONE_TASK, Buffer, Cost
from backends.cpu.rows import Rows, RowSet
from backends.models import ops


@dataclass(eq=False, kw_only=True)
class Dispatched(Rows):
    """Rows in the order of their experts, with what it takes to bring them back."""

    origin: RowSet
    routing_weights: Buffer
    places: Buffer


def dispatch(recorder: Recorder, op: ops.ExpertDispatch, source: Rows, scores: Rows) -> Dispatched:
    origin = source.rowset
    source = recorder.in_order(source)
    count = op.scores.width
    rowset = origin.expanded(recorder.program, op.per_row, count)
    choices, routing_weights, source_rows, places = (
        recorder.program.buffer(8 * rowset.capacity) for _ in range(4)
    )
    _route(recorder, op, recorder.writable(op.scores, scores), choices, routing_weights)
    arguments = kernels.DispatchArguments(
        rowset=origin.address,
        experts=count,
        per_row=op.per_row,
        choices=choices.address,
        expert_rowset=rowset.address,
        source_rows=source_rows.address,
        places=places.address,
    )
    recorder.program.call(
        kernels.dispatch,
        Variant(recorder.isa),
        arguments,
        origin.units,
        ONE_TASK,
        reads=[choices],
        writes=[rowset.table, source_rows, places],
    )
    return Dispatched(
        source.buffer,
        op.width,
        rowset,
        source_rows,
        origin=origin,
        routing_weights=routing_weights,
        places=places,
    )


def _route(
    recorder: Recorder,
    op: ops.ExpertDispatch,
    scores: Rows,
    choices: Buffer,
    routing_weights: Buffer,
) -> None:
    arguments = kernels.RouteArguments(
        rowset=scores.rowset.address,
        logits=scores.address,
        stride=scores.stride,
        experts=scores.width,
        per_row=op.per_row,
        renormalise=op.renormalise,
        scales=recorder.weights.vector(op.scales) if op.scales else 0,
        choices=choices.address,
        routing_weights=routing_weights.address,
    )
    if routing := op.sigmoid:
        arguments = arguments._replace(
            bias=recorder.weights.vector(routing.bias),
            groups=routing.groups,
            kept_groups=routing.kept_groups,
            epsilon=routing.epsilon,
        )
    recorder.need_scratch(2 * scores.stride)
    recorder.program.call(
        kernels.route,
        Variant(recorder.isa),
        arguments,
        scores.rowset.units,
        Cost(4 * scores.width),
        writes=[scores.buffer, choices, routing_weights],
    )


def combine(
    recorder: Recorder,
    op: ops.Combine,
    source: Rows,
    dispatch: Dispatched,
    addend: Rows | None = None,
) -> Rows:
    source = recorder.in_order(source)
    addend = recorder.in_order(addend) if addend else None
    output = recorder.new(op.width, dispatch.origin)
    arguments = kernels.CombineArguments(
        rowset=dispatch.origin.address,
        per_row=op.dispatch.per_row,
        places=dispatch.places.address,
        routing_weights=dispatch.routing_weights.address,
        expert_outputs=source.address,
        residual=addend.address if addend else recorder.zeros,
        residual_stride=addend.stride if addend else 0,
        output=output.address,
        stride=output.stride,
    )
    recorder.program.call(
        kernels.combine,
        Variant(recorder.isa),
        arguments,
        dispatch.origin.units,
        rowwise_cost(source),
        reads=[
            source.buffer,
            dispatch.places,
            dispatch.routing_weights,
            *(addend.buffers if addend else ()),
        ],
        writes=[output.buffer],
    )
    return output
