"""The launches that write the KV cache and attend from it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.attention_plan import SPARE_ENTRIES, AttentionShape, head_groups, query_tile
from backends.cuda.batch import Batch
from backends.cuda.gpu import Gpu
from backends.cuda.kernels import attention, rope
from backends.cuda.kernels.launch import launch
from backends.cuda.kv_cache import KvCache
from backends.cuda.resident import ResidentWeights
from backends.models.ops import Attention
from backends.weights.tensors import StoredTensor

_MERGED_VALUES = 512
_ROTATED_VALUES = 8192


def shape_of(layer: Attention, cache: KvCache, context_length: int) -> AttentionShape:
    return AttentionShape(
        span_tokens=query_tile(layer) * head_groups(layer) // layer.heads,
        kv_heads=head_groups(layer),
        window=layer.window or context_length,
        causal=layer.causal,
        table_index=cache.layout.table_index(layer),
        sees_whole_runs=layer.sees_whole_runs,
    )


def tile_of(dimensions: int) -> int:
    return int(max(16, next_power_of_2(dimensions)))


def positions_in_a_tile(head_bytes: int) -> int:
    if head_bytes <= 128:
        return 64
    return 32 if head_bytes <= 512 else 16


class PagedAttention:
    """Holds the tables and the buffers for partial results that all attention layers share."""

    def __init__(
        self,
        shapes: Mapping[Attention, AttentionShape],
        gpu: Gpu,
        batch: Batch,
        cache: KvCache,
        weights: ResidentWeights,
        *,
        context_length: int,
        max_rows: int,
    ) -> None:
        self._shapes = shapes
        self._gpu = gpu
        self._batch = batch
        self._cache = cache
        self._weights = weights
        self._growths = {
            growth: torch.tensor(growth.table(context_length), device=gpu.device)
            for growth in {layer.growth for layer in shapes if layer.growth}
        }
        # A rope is slow to hash.
        self._angles = {layer: batch.media.angles[layer.rope] for layer in shapes if layer.rope}
        splits = cdiv(context_length, attention.SPLIT.value)
        entries = max_rows + min(SPARE_ENTRIES, max_rows * splits)
        widest = max(op.width for op in shapes)
        most_heads = max(op.heads for op in shapes)
        self._partials = (
            torch.empty(entries * widest, device=gpu.device),
            torch.empty(entries * most_heads, 2, device=gpu.device),
        )

    def rotate(
        self,
        layer: Attention,
        query_norm: StoredTensor | None,
        queries: torch.Tensor,
        keys: torch.Tensor | None = None,
        values: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Write any keys and values to the cache, and return the queries that `attend` takes."""
        columns = self._batch.columns
        pages = self._cache.pages[layer]
        output = queries.new_empty(queries.shape, dtype=pages.keys.dtype)
        tile = tile_of(layer.head_dim)
        head_tile = min(next_power_of_2(layer.heads), cdiv(_ROTATED_VALUES, tile))
        key_norm = layer.norms.key if layer.norms else None
        epsilon = layer.norms.epsilon if layer.norms else 0.0
        launch(rope.rotate_and_cache, len(queries), cdiv(layer.heads, head_tile))(
            queries,
            keys,
            values,
            self._weights.vector(query_norm),
            self._weights.vector(key_norm),
            self._angles.get(layer),
            columns["angle_row"],
            self._growths[layer.growth] if layer.growth else None,
            columns["position"],
            self._batch.table_columns[self._shapes[layer].table_index],
            self._batch.tables,
            output,
            *pages,
            epsilon,
            largest=torch.finfo(output.dtype).max,
            query_stride=queries.stride(0),
            key_stride=0 if keys is None else keys.stride(0),
            value_stride=0 if values is None else values.stride(0),
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            pairs=layer.rope.width // 2 if layer.rope else 0,
            gap=layer.rope.gap if layer.rope else 0,
            head_tile=head_tile,
            kv_tile=next_power_of_2(layer.kv_heads),
            tile=tile,
            num_warps=8,
        )
        return output

    def attend(self, layer: Attention, queries: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        batch = self._batch
        shape = self._shapes[layer]
        tile = tile_of(layer.value_dim)
        lead = layer.head_dim - layer.value_dim
        plan = batch.plans[shape]
        head_bytes = tile * queries.dtype.itemsize
        tasks = plan.item_count * shape.kv_heads
        tile_kv = positions_in_a_tile(head_bytes)
        # Five stages keep three tiles of keys and values, since a table is read on the way.
        has_room = (6 * tile_kv + query_tile(layer)) * head_bytes < self._gpu.shared_bytes
        stages = 5 if has_room else 3
        launch(attention.attend, self._gpu.programs if batch.is_padded else tasks)(
            queries,
            *self._cache.pages[layer],
            plan.head,
            batch.tables,
            *self._partials,
            self._weights.vector(layer.bias.values) if layer.bias else None,
            batch.columns["run_last"] if layer.sees_whole_runs else None,
            shape.window,
            layer.scale * math.log2(math.e),
            causal=layer.causal,
            cap=layer.cap,
            reach=layer.bias.reach if layer.bias else 0,
            lead=lead,
            lead_tile=tile_of(lead),
            kv_heads=shape.kv_heads,
            group=layer.heads // shape.kv_heads,
            head_dim=layer.value_dim,
            tile=tile,
            tile_q=query_tile(layer),
            tile_kv=tile_kv,
            # Two sums of a wide head would not fit the registers of four warps.
            num_warps=4 if tile <= 128 else 8,
            num_stages=1 if queries.dtype == torch.float32 else stages,
        )
        output = queries.new_empty((len(queries), layer.width), dtype=dtype)
        head_tile = cdiv(_MERGED_VALUES, tile)
        launch(attention.merge, len(queries), cdiv(layer.heads, head_tile))(
            *self._partials,
            plan.entry_ends,
            self._weights.vector(layer.sinks.scores if layer.sinks else None),
            output,
            heads=layer.heads,
            head_dim=layer.value_dim,
            tile=tile,
            head_tile=head_tile,
        )
        return output
