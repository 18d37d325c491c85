"""Matrix products, and the routing of rows to their experts and back."""

from __future__ import annotations

from dataclasses import replace

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.kernels import experts
from backends.cuda.kernels.launch import launch
from backends.cuda.merging import Part, Products
from backends.cuda.ops.launcher import TILE, DecoderLauncher, Launcher, Rows
from backends.cuda.products import Routing
from backends.models import ops


def linear(
    launcher: Launcher, op: ops.Linear | Products, source: Rows, addend: Rows | None = None
) -> Rows:
    matrix = launcher.weights.matrices[op]
    added = addend.spread().contiguous() if addend else None
    if matrix.experts == 1:
        output = launcher.multiply(source.spread().to(launcher.dtype).contiguous(), matrix, added)
        return replace(source, values=output)
    rows = source.values.to(launcher.dtype).contiguous()
    output = launcher.multiply.by_experts(rows, matrix, source.routings[-1])
    return replace(source, values=output if added is None else output + added)


def adapted_linear(
    launcher: DecoderLauncher, op: ops.Linear | Products, source: Rows, addend: Rows | None = None
) -> Rows:
    """Multiply, and add what the adapters of a step's rows add."""
    if op.row_origin:
        return linear(launcher, op, source, addend)
    rows = source.values.to(launcher.dtype).contiguous()
    output = linear(launcher, op, Rows(rows), addend)
    launcher.adapters.add(op.matrices, rows, output.values)
    return output


def head_linear(launcher: Launcher, op: ops.HeadLinear, source: Rows) -> Rows:
    """Multiply as if each head were an expert, which has its part of every row."""
    count = len(source.values)
    heads = source.values.to(launcher.dtype).contiguous().view(count * op.heads, -1)
    numbers = torch.arange(len(heads), dtype=torch.int32, device=heads.device)
    members = numbers.view(count, op.heads).T.contiguous()
    routing = Routing(
        members, numbers.new_full([op.heads], count), heads.new_empty(count, op.heads)
    )
    output = launcher.multiply.by_experts(heads, launcher.weights.matrices[op], routing)
    return Rows(output.view(count, op.width))


def part(launcher: Launcher, op: Part, source: Rows) -> Rows:
    return replace(source, values=source.values.narrow(1, op.start, op.width))


def dispatch(launcher: Launcher, op: ops.ExpertDispatch, source: Rows, scores: Rows) -> Rows:
    logits = scores.spread()
    count, expert_count = logits.shape
    per_row = op.per_row
    routing_weights = logits.new_empty(count, per_row)
    choices = torch.empty_like(routing_weights, dtype=torch.int32)
    launch(experts.route, count)(
        logits,
        launcher.weights.vector(op.scales),
        launcher.weights.vector(op.sigmoid.bias) if op.sigmoid else None,
        choices,
        routing_weights,
        stride=logits.stride(0),
        experts=expert_count,
        per_row=per_row,
        renormalise=op.renormalise,
        groups=op.sigmoid.groups if op.sigmoid else 1,
        kept_groups=op.sigmoid.kept_groups if op.sigmoid else 1,
        epsilon=op.sigmoid.epsilon if op.sigmoid else 0.0,
        tile=next_power_of_2(expert_count),
        num_warps=1,
    )
    members = choices.new_empty(expert_count, count)
    counts = choices.new_empty(expert_count)
    launch(experts.gather_members, expert_count)(choices, members, counts, count, per_row, TILE)
    return Rows(source.spread(), (*source.routings, Routing(members, counts, routing_weights)))


def combine(
    launcher: Launcher, op: ops.Combine, source: Rows, dispatch: Rows, addend: Rows | None = None
) -> Rows:
    routing_weights = dispatch.routings[-1].routing_weights
    added = addend.spread().contiguous() if addend else None
    output = launcher.new(op, routing_weights)
    launch(experts.combine, len(routing_weights), cdiv(op.width, TILE))(
        source.spread().contiguous(),
        routing_weights,
        added,
        output,
        routing_weights.shape[1],
        op.width,
        TILE,
    )
    return Rows(output, dispatch.routings[:-1])
