"""The memory of cross-attention on a GPU, and the queries that sequences want back from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from backends.cuda.gpu import Gpu
from backends.models.encoder import NamedRows
from backends.models.ops import CrossAttention
from scheduler.step import Slice


def wants_queries(step: list[Slice]) -> bool:
    sources = (slice_.context.cross_source for slice_ in step)
    return any(source and source.queries for source in sources)


class CudaCrossCache:
    """Writes go on the decoder's stream, so they come before any step that reads them."""

    def __init__(
        self, layers: Sequence[CrossAttention], slots: int, gpu: Gpu, dtype: torch.dtype
    ) -> None:
        self.slots = slots
        self._gpu = gpu
        # By the name of the encoder's output.
        self.memory: dict[str, torch.Tensor] = {}
        for layer in layers:
            shape = slots, layer.heads, layer.length, layer.head_dim
            for name in layer.source_names(layer.index):
                self.memory[name] = torch.zeros(shape, dtype=dtype, device=gpu.device)
        # Each layer's, within `copying_queries`.
        self.queries: dict[int, torch.Tensor] | None = None

    def write(self, slot: int, outputs: NamedRows) -> None:
        with self._gpu.current():
            for name, memory in self.memory.items():
                _, heads, length, head_dim = memory.shape
                rows = self._gpu.upload(np.array(outputs[name])).view(length, heads, head_dim)
                memory[slot] = rows.transpose(0, 1)

    @contextmanager
    def copying_queries(self, step: list[Slice]) -> Iterator[None]:
        """Wrap a step's launch, and then give its queries to the sequences that want them."""
        by_layer: dict[int, torch.Tensor] = {}
        self.queries = by_layer
        try:
            yield
        finally:
            self.queries = None
        first_row = 0
        for slice_ in step:
            rows = slice(first_row, first_row + slice_.end - slice_.start)
            for layer, target in slice_.context.cross_source.queries.items():
                target[slice_.start : slice_.end] = self._gpu.download(by_layer[layer][rows])()
            first_row = rows.stop
