"""What every op needs to record itself: the program, the weights and buffers for rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from backends.cpu.adapters import AdapterBatch
from backends.cpu.batch import Batch
from backends.cpu.cross_cache import CrossBatch
from backends.cpu.kernels import rowwise
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.kv_cache import KvCache
from backends.cpu.position_tables import PositionTables
from backends.cpu.program import Cost, Program
from backends.cpu.rows import Rows, RowSet
from backends.cpu.weights import WeightLoader, row_stride
from backends.models.decoder import Decoder
from backends.models.graph import Graph
from backends.models.ngrams import NgramTable
from backends.models.ops import Op

BYTES_PER_NS = 20
VALUES_PER_NS = 4


def rowwise_cost(rows: Rows) -> Cost:
    copies = rows.rowset.copies
    return Cost(copies * rows.width / VALUES_PER_NS, copies)


@dataclass(frozen=True)
class Reduction:
    """A place where the program stops, before `instruction`, for the ranks to add up rows."""

    instruction: int
    address: int
    stride: int
    rowset: RowSet


class Recorder:
    """Records the kernel calls of any graph."""

    def __init__(self, graph: Graph, program: Program, isa: Isa, weights: WeightLoader) -> None:
        self.program = program
        self.isa = isa
        self.weights = weights
        # A row that stands in for a missing bias or residual.
        self.zeros = program.arena.reserve(row_stride(max(op.width for op in graph.ops)))
        self.scratch_bytes = 0
        self._graph = graph

    def need_scratch(self, size: int) -> None:
        """Make sure that each thread has at least this much scratch memory."""
        self.scratch_bytes = max(self.scratch_bytes, size)

    def new(self, width: int, rowset: RowSet, *, fills_padding: bool = True) -> Rows:
        """Allocate rows. A kernel that leaves their padding alone gets memory that is zero."""
        reusable = fills_padding or row_stride(width) == 4 * width
        buffer = self.program.buffer(rowset.capacity * row_stride(width), reusable=reusable)
        return Rows(buffer, width, rowset)

    def row_by_row(
        self,
        kernel: Callable[[Variant], Kernel],
        variant: Variant,
        arguments: NamedTuple,
        sources: list[Rows],
        output: Rows,
    ) -> Rows:
        """Record a kernel that writes each row of `output` from the sources, and return that."""
        reads = [buffer for source in sources for buffer in source.buffers]
        units = output.rowset.units
        cost = rowwise_cost(output)
        self.program.call(
            kernel, variant, arguments, units, cost, reads=reads, writes=[output.buffer]
        )
        return output

    def in_order(self, rows: Rows) -> Rows:
        """Return the rows for a kernel that knows nothing of `source_rows`."""
        return self._copy(rows) if rows.source_rows else rows

    def writable(self, op: Op, rows: Rows) -> Rows:
        """Return an op's rows for a kernel that works in place, copied if others need them."""
        return rows if self._graph.may_overwrite(op) else self._copy(rows)

    def _copy(self, rows: Rows) -> Rows:
        output = self.new(rows.width, rows.rowset)
        arguments = rowwise.CopyArguments(
            rows.rowset.address, rows.address, rows.order, output.address, rows.stride
        )
        return self.row_by_row(rowwise.copy, Variant(self.isa), arguments, [rows], output)


class DecoderRecorder(Recorder):
    """Also has what a decoder's ops read: the step's batch and the cache."""

    def __init__(
        self,
        decoder: Decoder,
        program: Program,
        isa: Isa,
        weights: WeightLoader,
        batch: Batch,
        cache: KvCache,
        tables: PositionTables,
        cross_batch: CrossBatch | None = None,
    ) -> None:
        super().__init__(decoder, program, isa, weights)
        self.batch = batch
        self.cache = cache
        self.tables = tables
        self.cross_batch = cross_batch
        self.adapters = AdapterBatch(program, isa, batch.rowset.capacity)
        self.reductions: list[Reduction] = []
        # The rows that Python fills before each run, by name.
        self.inputs: dict[str, Rows] = {}
        # The tables whose rows Python looks up before each run, and where it puts them.
        self.ngrams: list[tuple[NgramTable, NDArray[np.float32]]] = []
        # From this instruction on, the cache is only read.
        self.cache_writes_end = 0

    def note_cache_write(self) -> None:
        self.cache_writes_end = len(self.program.instructions)
