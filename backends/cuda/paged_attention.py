"""The KV cache, and the launches that write it and attend from it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.batch import Batch, query_tile
from backends.cuda.kernels import attention, rope
from backends.cuda.kernels.launch import launch
from backends.models.decoder import Decoder
from backends.models.ops import Attention
from backends.runtime.sizing import BLOCK_SIZE

# Steps of at most this many rows share a sequence's splits among programs, to fill the GPU.
_MOST_SHARING_ROWS = 32
_PROGRAMS_WANTED = 512
_MERGED_HEADS = 4


def block_bytes(decoder: Decoder, dtype: torch.dtype) -> int:
    return sum(2 * BLOCK_SIZE * op.keys.width * dtype.itemsize for op in decoder.each(Attention))


def _head_tile(layer: Attention) -> int:
    return int(max(16, next_power_of_2(layer.head_dim)))


class PagedAttention:
    def __init__(
        self, layers: Sequence[Attention], batch: Batch, dtype: torch.dtype, context_length: int
    ) -> None:
        self._layers, self._batch, self._dtype = layers, batch, dtype
        self._context_length = context_length
        self._splits = cdiv(context_length, attention.SPLIT.value)
        entries = _MOST_SHARING_ROWS * self._splits
        widest, most_heads = max(op.width for op in layers), max(op.heads for op in layers)
        self._partial_totals = torch.empty(entries * widest, device=batch.device)
        self._partial_scales = torch.empty(entries * most_heads, 2, device=batch.device)
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        """Besides the scheduler's blocks there is a spare one, for rows that only pad a step."""
        self.spare_block = blocks
        self._cache = {
            layer: torch.empty(
                (2, blocks + 1, layer.kv_heads, BLOCK_SIZE, layer.head_dim),
                dtype=self._dtype,
                device=self._batch.device,
            ).unbind()
            for layer in self._layers
        }

    def __call__(
        self, layer: Attention, qkv: torch.Tensor, norms: Sequence[torch.Tensor] = ()
    ) -> torch.Tensor:
        """`qkv` has each row's queries, keys and values side by side."""
        batch = self._batch
        queries = qkv.new_empty((len(qkv), layer.width), dtype=self._dtype)
        launch(rope.rotate_and_cache, len(qkv))(
            qkv,
            *(norms or (None, None)),
            batch.angles[layer.rope] if layer.rope else None,
            batch.angle_rows,
            batch.slots,
            queries,
            *self._cache[layer],
            layer.norms.epsilon if layer.norms else 0.0,
            largest=torch.finfo(self._dtype).max,
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            size=layer.head_dim,
            head_tile=next_power_of_2(layer.heads),
            kv_tile=next_power_of_2(layer.kv_heads),
            tile=_head_tile(layer),
            num_warps=8,
        )
        return self._attend(layer, queries)

    def _attend(self, layer: Attention, queries: torch.Tensor) -> torch.Tensor:
        batch, output = self._batch, torch.empty_like(queries)
        window, sharers = layer.window or self._context_length, 1
        if batch.rows <= _MOST_SHARING_ROWS:
            sharers = min(self._splits, cdiv(_PROGRAMS_WANTED, batch.span_count * layer.kv_heads))
        partials = self._partial_totals, self._partial_scales
        shape = {"splits": self._splits, "size": layer.head_dim, "tile": _head_tile(layer)}
        head_bytes = _head_tile(layer) * self._dtype.itemsize
        launch(attention.attend, batch.span_count, layer.kv_heads, sharers)(
            queries,
            *self._cache[layer],
            batch.spans,
            batch.tables,
            output,
            *partials,
            window,
            layer.scale * math.log2(math.e),
            kv_heads=layer.kv_heads,
            group=layer.heads // layer.kv_heads,
            tile_q=query_tile(layer),
            tile_kv=64 if head_bytes <= 256 else 32,
            num_stages=2,
            **shape,
        )
        if sharers > 1:
            launch(attention.merge, batch.rows, cdiv(layer.heads, _MERGED_HEADS))(
                *partials,
                batch.positions,
                output,
                window,
                heads=layer.heads,
                head_tile=_MERGED_HEADS,
                **shape,
            )
        return output
