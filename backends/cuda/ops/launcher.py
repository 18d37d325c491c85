"""What the handlers of ops work with."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from backends.cuda.adapters import CudaAdapters
from backends.cuda.batch import Batch
from backends.cuda.cross_cache import CudaCrossCache
from backends.cuda.gpu import Gpu
from backends.cuda.kv_cache import KvCache
from backends.cuda.merging import Products
from backends.cuda.paged_attention import PagedAttention, shape_of
from backends.cuda.products import Multiplier, Routing
from backends.cuda.resident import ResidentWeights
from backends.cuda.weights import WeightLoader
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.graph import Graph
from backends.runtime.group import Group
from backends.runtime.sizing import Sizes

TILE = 1024


@dataclass(frozen=True)
class Rows:
    """An op's result. `values` may be some columns of a wider tensor.

    `routings` are those of the dispatches that made these rows. Straight from a dispatch, each row
    is there once, and not once for each of its experts.
    """

    values: torch.Tensor
    routings: tuple[Routing, ...] = ()

    def spread(self) -> torch.Tensor:
        """Return the values with a row for each copy that a dispatch stands for."""
        copies = (
            self.routings[-1].routing_weights.numel() // len(self.values) if self.routings else 1
        )
        return self.values.repeat_interleave(copies, 0) if copies > 1 else self.values


class Launcher:
    """Launches the kernels of any graph, whose weights it loads onto the GPU."""

    def __init__(self, graph: Graph, gpu: Gpu, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.weights = ResidentWeights(graph, WeightLoader(gpu.device, dtype))
        self.multiply = Multiplier(gpu.device)
        self._graph = graph
        self._read_as_floats = _read_as_floats(graph)

    def type_of(self, op: ops.Op) -> torch.dtype:
        """Return the type of an op's result: float32, unless only matrix products read it."""
        return torch.float32 if op in self._read_as_floats else self.dtype

    def new(self, op: ops.Op, like: torch.Tensor) -> torch.Tensor:
        """Allocate an op's result, with as many rows as `like`."""
        return like.new_empty((len(like), op.width), dtype=self.type_of(op))

    def writable(self, op: ops.Op, rows: Rows) -> torch.Tensor:
        """Return an op's rows for a kernel that works in place, copied if others need them."""
        values = rows.spread()
        if self._graph.may_overwrite(op) and values.is_contiguous():
            return values
        return values.clone(memory_format=torch.contiguous_format)


class DecoderLauncher(Launcher):
    """Also has what a decoder's ops read: the step's batch, the cache and the other ranks."""

    def __init__(
        self,
        decoder: Decoder,
        gpu: Gpu,
        group: Group,
        dtype: torch.dtype,
        sizes: Sizes,
        cross_slots: int = 0,
    ) -> None:
        super().__init__(decoder, gpu, dtype)
        self.group = group
        self.adapters = CudaAdapters(gpu, decoder.matrices)
        config = sizes.scheduler
        length = sizes.context_length
        self.context_length = length
        max_rows = config.max_num_batched_tokens
        slots = min(config.max_num_seqs, max_rows)
        self.cache = KvCache(decoder, config, dtype, gpu.device)
        crossing = decoder.ops_of_type(ops.CrossAttention)
        self.cross_cache = CudaCrossCache(crossing, cross_slots, gpu, dtype)
        layers = decoder.ops_of_type(ops.Attention)
        shapes = {layer: shape_of(layer, self.cache, length) for layer in layers}
        ropes = {layer.rope for layer in layers if layer.rope}
        self.batch = Batch(
            gpu,
            shapes=set(shapes.values()),
            ropes=ropes | {op.rope for op in decoder.ops_of_type(ops.PickRuns)},
            context_length=length,
            max_rows=max_rows,
            max_slices=slots,
            table_count=self.cache.layout.table_count,
        )
        self.attention = PagedAttention(
            shapes,
            gpu,
            self.batch,
            self.cache,
            self.weights,
            context_length=length,
            max_rows=max_rows,
        )
        # The token that was last drawn in each batch slot.
        self.last_tokens = torch.zeros(slots, dtype=torch.int32, device=gpu.device)
        # The host fills these before each step.
        self.ngram_rows = {
            op: torch.zeros(max_rows, op.width, device=gpu.device)
            for op in decoder.ops_of_type(ops.NgramEmbed)
        }


def _read_as_floats(graph: Graph) -> set[ops.Op]:
    """Return the ops whose results are read by anything but a matrix product."""
    as_floats = set(graph.outputs.values())
    for op in reversed(graph.ops):
        # These inputs only put one op after another.
        exempt = {"earlier", "dispatch"}
        passes_to_products = isinstance(op, ops.ExpertDispatch) and op not in as_floats
        if isinstance(op, ops.Linear | Products) or passes_to_products:
            exempt.add("source")
        as_floats.update(source for name, source in op.inputs.items() if name not in exempt)
    return as_floats
