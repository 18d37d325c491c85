"""The KV cache, and the launches that write it and attend from it."""

from __future__ import annotations

import math

import torch
from triton import cdiv, next_power_of_2

from backends.cuda.batch import Batch, query_tile
from backends.cuda.kernels import attention, rope
from backends.cuda.kernels.launch import launch
from backends.models.config import DecoderConfig
from backends.runtime.sizing import BLOCK_SIZE

# Steps of at most this many rows share a sequence's splits among programs, to fill the GPU.
_MOST_SHARING_ROWS = 32
_PROGRAMS_WANTED = 512
_MERGED_HEADS = 4


def block_bytes(config: DecoderConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * BLOCK_SIZE * config.head_dim * dtype.itemsize


class PagedAttention:
    def __init__(
        self, config: DecoderConfig, batch: Batch, dtype: torch.dtype, context_length: int
    ) -> None:
        self._config, self._batch, self._dtype = config, batch, dtype
        self._context_length = context_length
        self._splits = cdiv(context_length, attention.SPLIT.value)
        self._tile = max(16, next_power_of_2(config.head_dim))
        entries = _MOST_SHARING_ROWS * config.heads * self._splits
        self._partial_totals = batch.angles.new_empty(entries, config.head_dim)
        self._partial_scales = batch.angles.new_empty(entries, 2)
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        """Besides the scheduler's blocks there is a spare one, for rows that only pad a step."""
        config, self.spare_block = self._config, blocks
        shape = blocks + 1, config.kv_heads, BLOCK_SIZE, config.head_dim
        self._cache = [
            self._batch.angles.new_empty((2, *shape), dtype=self._dtype).unbind()
            for _ in range(config.layers)
        ]

    def __call__(
        self, layer: int, qkv: torch.Tensor, norms: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        config, batch = self._config, self._batch
        queries = qkv.new_empty((len(qkv), config.heads * config.head_dim), dtype=self._dtype)
        launch(rope.rotate_and_cache, len(qkv))(
            qkv,
            *(norms or (None, None)),
            batch.angles,
            batch.angle_rows,
            batch.slots,
            queries,
            *self._cache[layer],
            config.epsilon,
            largest=torch.finfo(self._dtype).max,
            heads=config.heads,
            kv_heads=config.kv_heads,
            size=config.head_dim,
            head_tile=next_power_of_2(config.heads),
            kv_tile=next_power_of_2(config.kv_heads),
            tile=self._tile,
            num_warps=8,
        )
        return self._attend(layer, queries)

    def _attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        config, batch, output = self._config, self._batch, torch.empty_like(queries)
        window, sharers = config.windows[layer] or self._context_length, 1
        if batch.rows <= _MOST_SHARING_ROWS:
            sharers = min(self._splits, cdiv(_PROGRAMS_WANTED, batch.span_count * config.kv_heads))
        partials = self._partial_totals, self._partial_scales
        shape = {"splits": self._splits, "size": config.head_dim, "tile": self._tile}
        head_bytes = self._tile * self._dtype.itemsize
        launch(attention.attend, batch.span_count, config.kv_heads, sharers)(
            queries,
            *self._cache[layer],
            batch.spans,
            batch.tables,
            output,
            *partials,
            window,
            config.head_dim**-0.5 * math.log2(math.e),
            kv_heads=config.kv_heads,
            group=config.heads // config.kv_heads,
            tile_q=query_tile(config),
            tile_kv=64 if head_bytes <= 256 else 32,
            num_stages=2,
            **shape,
        )
        if sharers > 1:
            launch(attention.merge, batch.rows, cdiv(config.heads, _MERGED_HEADS))(
                *partials,
                batch.positions,
                output,
                window,
                heads=config.heads,
                head_tile=_MERGED_HEADS,
                **shape,
            )
        return output
