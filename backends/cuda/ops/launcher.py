"""What the handlers of ops work with."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from backends.cuda.batch import Batch
from backends.cuda.gpu import Gpu
from backends.cuda.kv_cache import KvCache
from backends.cuda.merging import Products
from backends.cuda.paged_attention import PagedAttention, sharing_of
from backends.cuda.products import Multiplier, Routing
from backends.cuda.resident import ResidentWeights
from backends.cuda.weights import WeightLoader
from backends.models import ops
from backends.models.decoder import Decoder
from backends.runtime.group import Group
from backends.runtime.sizing import Sizes

TILE = 1024


@dataclass(frozen=True)
class Rows:
    """`values` may be some columns of a wider tensor. `routings` are those of the dispatches that
    made these rows. Straight from a dispatch, each row is there once, and not for each expert."""

    values: torch.Tensor
    routings: tuple[Routing, ...] = ()

    def spread(self) -> torch.Tensor:
        copies = self.routings[-1].shares.numel() // len(self.values) if self.routings else 1
        return self.values.repeat_interleave(copies, 0) if copies > 1 else self.values


class Launcher:
    def __init__(
        self, decoder: Decoder, gpu: Gpu, group: Group, dtype: torch.dtype, sizes: Sizes
    ) -> None:
        self.decoder, self.group, self.dtype = decoder, group, dtype
        config, length = sizes.scheduler, sizes.context_length
        limits = {"context_length": length, "max_rows": config.max_num_batched_tokens}
        seats = min(config.max_num_seqs, config.max_num_batched_tokens)
        self.weights = ResidentWeights(decoder, WeightLoader(gpu.device, dtype))
        self.cache = KvCache(decoder, config, dtype, gpu.device)
        sharings = {op: sharing_of(op, self.cache, length) for op in decoder.each(ops.Attention)}
        ropes = {layer.rope for layer in sharings if layer.rope}
        table_count = self.cache.layout.table_count
        self.batch = Batch(
            gpu, {*sharings.values()}, ropes, max_slices=seats, table_count=table_count, **limits
        )
        self.attention = PagedAttention(
            sharings, gpu, self.batch, self.cache, self.weights, **limits
        )
        self.multiply = Multiplier(gpu.device)
        self.last_tokens = torch.zeros(seats, dtype=torch.int32, device=gpu.device)
        self._read_as_floats = _read_as_floats(decoder)

    def type_of(self, op: ops.Op) -> torch.dtype:
        """Results are float32, but need not be where only products read them."""
        return torch.float32 if op in self._read_as_floats else self.dtype

    def new(self, op: ops.Op, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty((len(like), op.width), dtype=self.type_of(op))

    def writable(self, op: ops.Op, rows: Rows) -> torch.Tensor:
        values = rows.spread()
        is_own = self.decoder.may_overwrite(op) and values.is_contiguous()
        return values if is_own else values.clone(memory_format=torch.contiguous_format)


def _read_as_floats(decoder: Decoder) -> set[ops.Op]:
    found = {decoder.logits}
    for op in reversed(decoder.ops):
        passes_to_products = isinstance(op, ops.Dispatch) and op not in found
        is_product = isinstance(op, ops.Linear | Products) or passes_to_products
        # These inputs only put one op after another.
        others = ("earlier", "dispatch", "source" if is_product else "")
        found |= {each for name, each in op.inputs.items() if name not in others}
    return found
