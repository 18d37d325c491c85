"""The memory of cross-attention on a CPU, and the table through which a step finds its slots."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from backends.cpu.arena import Arena, address
from backends.cpu.kernels import cross_attention as kernels
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Variant, compile_kernel
from backends.cpu.kernels.pages import PageFormat
from backends.cpu.rows import Rows
from backends.models.encoder import NamedRows
from backends.models.ops import CrossAttention
from backends.runtime.cross_cache import CrossSource
from scheduler.arithmetic import ceil_div
from scheduler.config import BLOCK_SIZE
from scheduler.step import Slice


def page_count(layer: CrossAttention) -> int:
    return ceil_div(layer.length, BLOCK_SIZE)


def slot_bytes(layers: Sequence[CrossAttention], bits: int) -> int:
    return sum(
        layer.heads * page_count(layer) * PageFormat(layer.head_dim, bits).page_bytes
        for layer in layers
    )


class CpuCrossCache:
    """A slot holds all layers, one after another. The end of a head's last page stays zero."""

    def __init__(
        self, layers: Sequence[CrossAttention], slots: int, isa: Isa, bits: int, arena: Arena
    ) -> None:
        self.slots = slots
        self.slot_stride = slot_bytes(layers, bits)
        self.memory = arena.zeros(slots * self.slot_stride)
        self._layers = layers
        self._isa = isa
        self._bits = bits
        self._write_kernels = {
            layer: compile_kernel(kernels.write_pages, self.variant(layer)).ctypes
            for layer in layers
        }

    def variant(self, layer: CrossAttention) -> Variant:
        return Variant(self._isa, head_dim=layer.head_dim, cache_bits=self._bits)

    def address_of(self, layer: CrossAttention) -> int:
        """Return the address of a layer's pages in the first slot."""
        earlier = self._layers[: self._layers.index(layer)]
        return address(self.memory) + slot_bytes(earlier, self._bits)

    def write(self, slot: int, outputs: NamedRows) -> None:
        for layer in self._layers:
            names = layer.source_names(layer.index)
            keys, values = (np.ascontiguousarray(outputs[name]) for name in names)
            if not keys.shape == values.shape == (layer.length, layer.width):
                raise ValueError(f"the outputs {names} do not fit their layer")
            arguments = kernels.WriteArguments(
                keys=address(keys),
                values=address(values),
                stride=keys.strides[0],
                length=layer.length,
                heads=layer.heads,
                pages=self.address_of(layer) + slot * self.slot_stride,
                page_count=page_count(layer),
            )
            record = np.array(arguments, np.int64)
            self._write_kernels[layer](address(record), 0, 1, 0)


class CrossBatch:
    """Tells the kernels which slot each slice of a step reads, and hands queries back."""

    def __init__(self, cache: CpuCrossCache, arena: Arena, capacity: int) -> None:
        self.cache = cache
        self.count = arena.zeros(1, np.int64)
        readers = arena.zeros(capacity * len(kernels.Reader._fields), np.int64)
        self.readers = readers.reshape(capacity, -1)
        # By layer. Holding them keeps their memory from being reused within a step.
        self.queries: dict[int, Rows] = {}

    def load(self, step: list[Slice]) -> None:
        self.count[0] = len(step)
        first_row = 0
        for number, slice_ in enumerate(step):
            source: CrossSource = slice_.context.cross_source
            rows = slice_.end - slice_.start
            self.readers[number] = kernels.Reader(first_row, rows, source.slot)
            first_row += rows

    def copy_queries(self, step: list[Slice]) -> None:
        """Give the queries of the step that has run to the sequences that want them."""
        for slice_, (first_row, rows, _) in zip(step, self.readers, strict=False):
            source: CrossSource = slice_.context.cross_source
            for layer, target in source.queries.items():
                queries = self.queries[layer].as_array()
                target[slice_.start : slice_.end] = queries[first_row : first_row + rows]
