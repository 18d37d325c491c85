"""The decoder's operations on a GPU.

Sums and the residual stream are float32; the inputs of products have the compute type.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.batch import Batch
from backends.cuda.kernels import experts, rowwise
from backends.cuda.kernels.launch import launch
from backends.cuda.paged_attention import PagedAttention
from backends.cuda.products import Routing, multiply, multiply_by_experts
from backends.cuda.weights import Matrix, fuse
from backends.models.config import DecoderConfig
from backends.runtime.group import Group

_TILE = 1024


@dataclass(frozen=True)
class Rows:
    """With `pending`, these are the rows times that matrix, not yet computed: the products of
    one input, such as Q, K and V, then share a launch."""

    values: torch.Tensor
    pending: Matrix | None = None
    routing: Routing | None = None


class CudaOps:
    def __init__(
        self,
        config: DecoderConfig,
        batch: Batch,
        attention: PagedAttention,
        dtype: torch.dtype,
        group: Group,
    ) -> None:
        self._config, self._batch, self._attention = config, batch, attention
        self._dtype, self._group = dtype, group
        self._fused: dict[tuple[Matrix, ...], Matrix] = {}

    def compute(self, *parts: Rows) -> torch.Tensor:
        """The pending products of one input, side by side."""
        rows, matrices = parts[0], tuple(part.pending for part in parts if part.pending)
        if len({matrix.layout for matrix in matrices}) > 1:
            return torch.cat([self.compute(part) for part in parts], 1)
        if matrices not in self._fused:
            self._fused[matrices] = fuse(matrices) if len(matrices) > 1 else matrices[0]
        if rows.routing:
            return multiply_by_experts(rows.values, self._fused[matrices], rows.routing)
        return multiply(rows.values, self._fused[matrices], None)

    def embed(self, table: Matrix) -> Rows:
        batch = self._batch
        output = batch.angles.new_empty(batch.rows, table.width)
        launch(rowwise.embed, batch.rows, cdiv(table.width, _TILE))(
            batch.tokens, table.values, output, table.width, table.stride, table.layout, _TILE
        )
        return Rows(output)

    def apply_features(self, rows: Rows, level: int) -> Rows:
        for places, values in self._batch.features:
            base = rows.values.index_select(0, places) if level else 0
            rows.values.index_copy_(0, places, values[:, level] + base)
        return rows

    def norm(self, rows: Rows, weight: torch.Tensor) -> Rows:
        (count, width), output = rows.values.shape, torch.empty_like(rows.values, dtype=self._dtype)
        launch(rowwise.norm, count)(
            rows.values,
            weight,
            output,
            self._config.epsilon,
            width,
            next_power_of_2(width),
            num_warps=8,
        )
        return Rows(output)

    def linear(self, rows: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        if residual is None:
            return replace(rows, pending=matrix)
        return Rows(self._group.sum(multiply(rows.values, matrix, self._added_once(residual))))

    def _added_once(self, residual: Rows) -> torch.Tensor | None:
        return residual.values if self._group.rank == 0 else None

    def gate(self, gate: Rows, up: Rows) -> Rows:
        both = self.compute(gate, up)
        count, width = len(both), both.shape[1] // 2
        output = both.new_empty((count, width), dtype=self._dtype)
        launch(rowwise.gate, count, cdiv(width, _TILE))(
            both, both[:, width:], output, width, 2 * width, _TILE
        )
        return Rows(output, routing=gate.routing)

    def attention(
        self, layer: int, qkv: Sequence[Rows], qk_norms: tuple[torch.Tensor, torch.Tensor] | None
    ) -> Rows:
        return Rows(self._attention(layer, self.compute(*qkv), qk_norms))

    def dispatch(self, rows: Rows, router_logits: Rows) -> Rows:
        config, logits = self._config.experts, self.compute(router_logits)
        assert config is not None
        count, per_row = len(logits), config.per_token
        shares = logits.new_empty(count, per_row)
        choices = torch.empty_like(shares, dtype=torch.int32)
        launch(experts.route, count)(
            logits,
            choices,
            shares,
            config.count,
            per_row,
            config.renormalise,
            next_power_of_2(config.count),
            num_warps=1,
        )
        members, counts = choices.new_empty(config.count, count), choices.new_empty(config.count)
        launch(experts.gather_members, config.count)(
            choices, members, counts, count, per_row, _TILE
        )
        return Rows(rows.values, routing=Routing(members, counts, shares))

    def combine(self, expert_rows: Rows, residual: Rows) -> Rows:
        assert expert_rows.routing is not None
        shares, output = expert_rows.routing.shares, torch.empty_like(residual.values)
        count, width = output.shape
        launch(experts.combine, count, cdiv(width, _TILE))(
            self.compute(expert_rows),
            shares,
            self._added_once(residual),
            output,
            shares.shape[1],
            width,
            _TILE,
        )
        return Rows(self._group.sum(output))
