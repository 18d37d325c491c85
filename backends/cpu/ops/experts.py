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
    shares: Buffer
    places: Buffer


def dispatch(r: Recorder, op: ops.Dispatch, source: Rows, scores: Rows) -> Dispatched:
    source, origin, count = r.in_order(source), source.rowset, op.scores.width
    rowset = origin.expanded(r.program, op.per_row, count)
    choices, shares, source_rows, places = (r.program.buffer(8 * rowset.capacity) for _ in range(4))
    _route(r, op, r.writable(op.scores, scores), choices, shares)
    arguments = kernels.DispatchArguments(
        rowset=origin.address,
        experts=count,
        per_row=op.per_row,
        choices=choices.address,
        expert_rowset=rowset.address,
        source_rows=source_rows.address,
        places=places.address,
    )
    r.program.call(
        kernels.dispatch,
        Variant(r.isa),
        arguments,
        origin.units,
        ONE_TASK,
        reads=[choices],
        writes=[rowset.table, source_rows, places],
    )
    return Dispatched(
        source.buffer, op.width, rowset, source_rows, origin=origin, shares=shares, places=places
    )


def _route(r: Recorder, op: ops.Dispatch, scores: Rows, choices: Buffer, shares: Buffer) -> None:
    arguments = kernels.RouteArguments(
        rowset=scores.rowset.address,
        logits=scores.address,
        stride=scores.stride,
        experts=scores.width,
        per_row=op.per_row,
        renormalise=op.renormalise,
        scales=r.weights.vector(op.scales) if op.scales else 0,
        choices=choices.address,
        shares=shares.address,
    )
    r.need_scratch(2 * scores.stride)
    r.program.call(
        kernels.route,
        Variant(r.isa),
        arguments,
        scores.rowset.units,
        Cost(4 * scores.width),
        writes=[scores.buffer, choices, shares],
    )


def combine(
    r: Recorder, op: ops.Combine, source: Rows, dispatch: Dispatched, addend: Rows | None = None
) -> Rows:
    source, addend = r.in_order(source), addend and r.in_order(addend)
    output = r.new(op.width, dispatch.origin)
    arguments = kernels.CombineArguments(
        rowset=dispatch.origin.address,
        per_row=op.dispatch.per_row,
        places=dispatch.places.address,
        shares=dispatch.shares.address,
        expert_outputs=source.address,
        residual=addend.address if addend else r.zeros,
        residual_stride=addend.stride if addend else 0,
        output=output.address,
        stride=output.stride,
    )
    r.program.call(
        kernels.combine,
        Variant(r.isa),
        arguments,
        dispatch.origin.units,
        rowwise_cost(source),
        reads=[
            source.buffer,
            dispatch.places,
            dispatch.shares,
            *(addend.buffers if addend else ()),
        ],
        writes=[output.buffer],
    )
    return output
