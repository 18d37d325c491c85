"""The ops on a GPU.

Sums and the residual stream are float32. Norms, gates and attention feed products, so they give
the compute type; each op casts what it takes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.batch import Batch
from backends.cuda.kernels import experts, rowwise
from backends.cuda.kernels.launch import launch
from backends.cuda.merging import Part, Products
from backends.cuda.paged_attention import PagedAttention
from backends.cuda.products import Routing, multiply, multiply_by_experts
from backends.cuda.resident import ResidentWeights
from backends.models import ops
from backends.models.decoder import Decoder
from backends.runtime.group import Group

_TILE = 1024


@dataclass(frozen=True)
class Rows:
    """`routings` are those of the dispatches that made these rows. Straight from a dispatch,
    `values` still has each row once, and not once for each of its experts."""

    values: torch.Tensor
    routings: tuple[Routing, ...] = ()

    def spread(self) -> torch.Tensor:
        copies = self.routings[-1].shares.numel() // len(self.values) if self.routings else 1
        return self.values.repeat_interleave(copies, 0) if copies > 1 else self.values

    def floats(self) -> torch.Tensor:
        return self.spread().float()


class CudaOps:
    def __init__(
        self,
        decoder: Decoder,
        weights: ResidentWeights,
        batch: Batch,
        attention: PagedAttention,
        dtype: torch.dtype,
        group: Group,
    ) -> None:
        self._decoder, self._weights, self._batch = decoder, weights, batch
        self._attention, self._dtype, self._group = attention, dtype, group

    def handlers(self) -> Mapping[type[ops.Op], Callable[..., Rows]]:
        return {
            ops.Add: self._add,
            ops.ApplyFeatures: self._apply_features,
            ops.Attention: self._attend,
            ops.Combine: self._combine,
            ops.Dispatch: self._dispatch,
            ops.Embed: self._embed,
            ops.Gate: self._gate,
            ops.Linear: self._linear,
            ops.Norm: self._norm,
            ops.SumOverRanks: self._sum_over_ranks,
            Products: self._linear,
            Part: lambda op, source: source,
        }

    def _writable(self, op: ops.Op, rows: Rows) -> torch.Tensor:
        return rows.spread().to(torch.float32, copy=not self._decoder.may_overwrite(op))

    def _embed(self, op: ops.Embed) -> Rows:
        batch, table = self._batch, self._weights.matrices[op]
        output = torch.empty(batch.rows, table.width, device=batch.device)
        launch(rowwise.embed, batch.rows, cdiv(table.width, _TILE))(
            batch.tokens, table.values, output, table.width, table.stride, table.layout, _TILE
        )
        return Rows(output)

    def _apply_features(self, op: ops.ApplyFeatures, source: Rows) -> Rows:
        rows = self._writable(op.source, source)
        for places, values in self._batch.features:
            base = rows.index_select(0, places) if op.level else 0
            rows.index_copy_(0, places, values[:, op.level] + base)
        return Rows(rows)

    def _norm(self, op: ops.Norm, source: Rows) -> Rows:
        [weight], rows = self._weights.vectors[op], source.floats()
        output = torch.empty_like(rows, dtype=self._dtype)
        launch(rowwise.norm, len(rows))(
            rows, weight, output, op.epsilon, op.width, next_power_of_2(op.width), num_warps=8
        )
        return replace(source, values=output)

    def _linear(self, op: ops.Linear | Products, source: Rows, addend: Rows | None = None) -> Rows:
        matrix, added = self._weights.matrices[op], addend.floats() if addend else None
        if len(matrix.values) == 1:
            return replace(source, values=multiply(source.spread().to(self._dtype), matrix, added))
        output = multiply_by_experts(source.values.to(self._dtype), matrix, source.routings[-1])
        return replace(source, values=output if added is None else output + added)

    def _add(self, op: ops.Add, left: Rows, right: Rows) -> Rows:
        return replace(left, values=left.floats() + right.floats())

    def _sum_over_ranks(self, op: ops.SumOverRanks, source: Rows) -> Rows:
        return replace(source, values=self._group.sum(self._writable(op.source, source)))

    def _gate(self, op: ops.Gate, gate: Rows, up: Rows) -> Rows:
        both, width = _together(op.gate, gate, up), op.width
        output = both.new_empty((len(both), width), dtype=self._dtype)
        launch(rowwise.gate, len(both), cdiv(width, _TILE))(
            both, both[:, width:], output, width, 2 * width, _TILE
        )
        return replace(gate, values=output)

    def _attend(self, op: ops.Attention, queries: Rows, keys: Rows, values: Rows) -> Rows:
        qkv = _together(op.queries, queries, keys, values)
        return Rows(self._attention(op, qkv, self._weights.vectors[op]))

    def _dispatch(self, op: ops.Dispatch, source: Rows, scores: Rows) -> Rows:
        logits = scores.floats()
        (count, expert_count), per_row = logits.shape, op.per_row
        shares = logits.new_empty(count, per_row)
        choices = torch.empty_like(shares, dtype=torch.int32)
        tile = next_power_of_2(expert_count)
        launch(experts.route, count)(
            logits, choices, shares, expert_count, per_row, op.renormalise, tile, num_warps=1
        )
        members, counts = choices.new_empty(expert_count, count), choices.new_empty(expert_count)
        launch(experts.gather_members, expert_count)(
            choices, members, counts, count, per_row, _TILE
        )
        return Rows(source.spread(), (*source.routings, Routing(members, counts, shares)))

    def _combine(
        self, op: ops.Combine, source: Rows, dispatch: Rows, addend: Rows | None = None
    ) -> Rows:
        shares, added = dispatch.routings[-1].shares, addend.floats() if addend else None
        output = shares.new_empty(len(shares), op.width)
        launch(experts.combine, len(shares), cdiv(op.width, _TILE))(
            source.floats(), shares, added, output, shares.shape[1], op.width, _TILE
        )
        return Rows(output, dispatch.routings[:-1])


def _together(first: ops.Op, *parts: Rows) -> torch.Tensor:
    if isinstance(first, Part):
        return parts[0].values
    return torch.cat([part.floats() for part in parts], 1)
