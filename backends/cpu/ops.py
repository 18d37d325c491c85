"""The decoder's operations on a CPU. Calling one records it in a program; nothing runs yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.cpu.arena import address
from backends.cpu.batch import Batch, RowSet
from backends.cpu.kernels import activations, attention, experts, matmul, rope, rowwise
from backends.cpu.kernels.activation_blocks import activation_bytes
from backends.cpu.kernels.formats import WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant
from backends.cpu.kv_cache import KvCache
from backends.cpu.program import ONE_TASK, Buffer, Cost, Program
from backends.cpu.weights import PackedMatrix, row_stride
from backends.models.config import DecoderConfig
from backends.models.rope import rope_table

_BYTES_PER_NS = 20
_PRODUCTS_PER_NS = 100
_VALUES_PER_NS = 4
_LONGER_THAN_ANY_TASK_NS = 1_000_000


@dataclass(frozen=True)
class _Routing:
    rowset: RowSet
    choices: Buffer
    shares: Buffer
    source_rows: Buffer
    places: Buffer


@dataclass(eq=False)
class Rows:
    """float32 rows. With `source_rows`, they are those rows of the buffer, not yet copied."""

    buffer: Buffer
    width: int
    rowset: RowSet
    source_rows: int = 0
    packed: dict[object, Buffer] = field(default_factory=dict)

    @property
    def address(self) -> int:
        return self.buffer.address

    @property
    def stride(self) -> int:
        return row_stride(self.width)

    @property
    def inputs(self) -> list[Buffer]:
        return [self.buffer, self.rowset.table]


class CpuOps:
    def __init__(
        self,
        program: Program,
        isa: Isa,
        config: DecoderConfig,
        batch: Batch,
        cache: KvCache,
        context_length: int,
    ) -> None:
        self._program, self._isa, self._config = program, isa, config
        self._batch, self._cache, self._context_length = batch, cache, context_length
        self._angles = rope_table(config, context_length)
        widths = [config.vocabulary, config.width, config.mlp_width, config.heads * config.head_dim]
        if config.experts:
            widths += [config.experts.width, config.experts.count]
            self._routing = self._make_routing(config.experts.count, config.experts.per_token)
        self._zeros = program.arena.reserve(row_stride(max(widths)))

    def _make_routing(self, count: int, per_token: int) -> _Routing:
        rowset = self._batch.rowset.expanded(self._program, per_token, count)
        tables = (self._program.buffer(8 * rowset.capacity) for _ in range(4))
        return _Routing(rowset, *tables)

    def _new(self, width: int, rowset: RowSet, *, fills_padding: bool = True) -> Rows:
        reusable = fills_padding or row_stride(width) == 4 * width
        buffer = self._program.buffer(rowset.capacity * row_stride(width), reusable=reusable)
        return Rows(buffer, width, rowset)

    def _rowwise_cost(self, rows: Rows) -> Cost:
        copies = rows.rowset.copies
        return Cost(copies * rows.width / _VALUES_PER_NS, copies)

    def embed(self, table: PackedMatrix) -> Rows:
        rowset = self._batch.rowset
        output = self._new(table.inputs, rowset)
        arguments = rowwise.EmbedArguments(
            rowset=rowset.address,
            rows=self._batch.rows.address,
            weights=table.address,
            panel_bytes=table.panel_bytes,
            blocks=table.blocks,
            output=output.address,
            stride=output.stride,
        )
        self._program.call(
            rowwise.embed,
            Variant(self._isa, table.layout),
            arguments,
            rowset.units,
            Cost(table.panel_bytes / _BYTES_PER_NS),
            reads=[self._batch.rows],
            writes=[output.buffer],
        )
        return output

    def apply_features(self, rows: Rows, level: int) -> Rows:
        arguments = rowwise.FeatureArguments(
            rows.rowset.address,
            self._batch.rows.address,
            level,
            rows.address,
            rows.stride,
            rows.width,
        )
        self._program.call(
            rowwise.apply_features,
            Variant(self._isa),
            arguments,
            rows.rowset.units,
            ONE_TASK,
            writes=[rows.buffer],
        )
        return rows

    def norm(self, rows: Rows, weight: int) -> Rows:
        output = self._new(rows.width, rows.rowset)
        arguments = rowwise.NormArguments(
            rowset=rows.rowset.address,
            source=rows.address,
            source_rows=rows.source_rows,
            weight=weight,
            output=output.address,
            stride=rows.stride,
            width=rows.width,
            epsilon=self._config.epsilon,
        )
        self._program.call(
            rowwise.norm,
            Variant(self._isa),
            arguments,
            rows.rowset.units,
            self._rowwise_cost(rows),
            reads=rows.inputs,
            writes=[output.buffer],
        )
        return output

    def gate(self, gate: Rows, up: Rows) -> Rows:
        output = self._new(gate.width, gate.rowset)
        self._program.call(
            rowwise.gate,
            Variant(self._isa),
            rowwise.GateArguments(
                gate.rowset.address, gate.address, up.address, output.address, gate.stride
            ),
            gate.rowset.units,
            self._rowwise_cost(gate),
            reads=[gate.buffer, up.buffer],
            writes=[output.buffer],
        )
        return output

    def _packed(self, rows: Rows, layout: WeightFormat, blocks: int) -> Buffer:
        kind = layout if layout.is_integer else None
        if kind not in rows.packed:
            target = self._program.buffer(rows.rowset.capacity * blocks * activation_bytes(layout))
            arguments = activations.PackArguments(
                rowset=rows.rowset.address,
                source=rows.address,
                source_stride=rows.stride,
                source_rows=rows.source_rows,
                target=target.address,
                blocks=blocks,
            )
            self._program.call(
                activations.pack,
                Variant(self._isa, layout),
                arguments,
                rows.rowset.units,
                self._rowwise_cost(rows),
                reads=rows.inputs,
                writes=[target],
            )
            rows.packed[kind] = target
        return rows.packed[kind]

    def linear(self, rows: Rows, matrix: PackedMatrix, residual: Rows | None = None) -> Rows:
        packed = self._packed(rows, matrix.layout, matrix.blocks)
        output, copies = self._new(matrix.outputs, rows.rowset), rows.rowset.copies
        arguments = matmul.MatmulArguments(
            rowset=rows.rowset.address,
            weights=matrix.address,
            panels=matrix.panels,
            panel_bytes=matrix.panel_bytes,
            blocks=matrix.blocks,
            activations=packed.address,
            bias=matrix.bias or self._zeros,
            output=output.address,
            stride=output.stride,
            residual=residual.address if residual else self._zeros,
            residual_stride=residual.stride if residual else 0,
        )
        cost = Cost(
            unit_ns=copies * matrix.outputs * matrix.inputs / _PRODUCTS_PER_NS,
            tasks_per_unit=copies * matrix.panels,
            fixed_ns=copies * matrix.panels * matrix.panel_bytes / _BYTES_PER_NS,
        )
        self._program.call(
            matmul.matmul,
            Variant(self._isa, matrix.layout),
            arguments,
            rows.rowset.units,
            cost,
            reads=[packed, residual.buffer] if residual else [packed],
            writes=[output.buffer],
        )
        return output

    def attention(self, layer: int, qkv: Sequence[Rows], qk_norms: tuple[int, int] | None) -> Rows:
        config, batch, queries = self._config, self._batch, qkv[0]
        variant = Variant(self._isa, head_dim=config.head_dim)
        self._rotate_and_cache(variant, layer, qkv, qk_norms or (0, 0))
        output = self._new(queries.width, queries.rowset, fills_padding=False)
        arguments = attention.AttentionArguments(
            span_count=batch.span_count_address,
            spans=batch.spans.address,
            rows=batch.rows.address,
            queries=queries.address,
            output=output.address,
            stride=output.stride,
            kv_heads=config.kv_heads,
            group=config.heads // config.kv_heads,
            window=config.windows[layer] or self._context_length,
            cache=self._cache.layer(layer),
            block_stride=self._cache.block_stride,
            score_stride=attention.score_stride(self._isa, self._context_length),
        )
        self._program.call(
            attention.attention,
            variant,
            arguments,
            batch.span_count_address,
            Cost(_LONGER_THAN_ANY_TASK_NS, config.kv_heads),
            reads=[queries.buffer],
            writes=[output.buffer],
        )
        return output

    def _rotate_and_cache(
        self, variant: Variant, layer: int, qkv: Sequence[Rows], norms: tuple[int, int]
    ) -> None:
        config, (queries, keys, values) = self._config, qkv
        arguments = rope.RopeArguments(
            rowset=queries.rowset.address,
            rows=self._batch.rows.address,
            queries=queries.address,
            query_stride=queries.stride,
            keys=keys.address,
            values=values.address,
            key_stride=keys.stride,
            heads=config.heads,
            kv_heads=config.kv_heads,
            query_norm=norms[0],
            key_norm=norms[1],
            epsilon=config.epsilon,
            angles=address(self._angles),
            scale=config.head_dim**-0.5,
            cache=self._cache.layer(layer),
            block_stride=self._cache.block_stride,
        )
        self._program.call(
            rope.rope,
            variant,
            arguments,
            queries.rowset.units,
            Cost(queries.width / _VALUES_PER_NS + keys.width),
            reads=[values.buffer],
            writes=[queries.buffer, keys.buffer],
        )

    def dispatch(self, rows: Rows, router_logits: Rows) -> Rows:
        config, routing, rowset = self._config.experts, self._routing, rows.rowset
        assert config is not None
        route = experts.RouteArguments(
            rowset=rowset.address,
            logits=router_logits.address,
            stride=router_logits.stride,
            experts=config.count,
            per_row=config.per_token,
            renormalise=config.renormalise,
            choices=routing.choices.address,
            shares=routing.shares.address,
        )
        self._program.call(
            experts.route,
            Variant(self._isa),
            route,
            rowset.units,
            Cost(4 * config.count),
            writes=[router_logits.buffer, routing.choices, routing.shares],
        )
        sort = experts.DispatchArguments(
            rowset=rowset.address,
            experts=config.count,
            per_row=config.per_token,
            choices=routing.choices.address,
            expert_rowset=routing.rowset.address,
            source_rows=routing.source_rows.address,
            places=routing.places.address,
        )
        self._program.call(
            experts.dispatch,
            Variant(self._isa),
            sort,
            rowset.units,
            ONE_TASK,
            reads=[routing.choices],
            writes=[routing.rowset.table, routing.source_rows, routing.places],
        )
        return Rows(rows.buffer, rows.width, routing.rowset, routing.source_rows.address)

    def combine(self, expert_rows: Rows, residual: Rows) -> Rows:
        output = self._new(residual.width, residual.rowset)
        arguments = experts.CombineArguments(
            rowset=residual.rowset.address,
            per_row=expert_rows.rowset.copies,
            places=self._routing.places.address,
            shares=self._routing.shares.address,
            expert_outputs=expert_rows.address,
            residual=residual.address,
            output=output.address,
            stride=output.stride,
        )
        self._program.call(
            experts.combine,
            Variant(self._isa),
            arguments,
            residual.rowset.units,
            self._rowwise_cost(expert_rows),
            reads=[expert_rows.buffer, residual.buffer],
            writes=[output.buffer],
        )
        return output
