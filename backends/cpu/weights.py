"""Loads stored tensors into the memory and layout that the kernels read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.formats import QUANT_BLOCK, WeightFormat
from backends.cpu.kernels.isa import Isa
from backends.cpu.kernels.jit import Kernel, Variant, compile_kernel
from backends.cpu.kernels.repack import RepackArguments, repack, stored_bytes
from backends.cpu.precision import Precision
from backends.models.matrix import Matrix
from backends.weights.grids import plain_rows
from backends.weights.tensors import Bytes, StoredTensor
from scheduler.arithmetic import ceil_div

_BYTES_AT_ONCE = 1 << 19
# A thread fills several huge pages in a row. Two that touch a new page together both clear one.
_BYTES_OF_A_JOB = 1 << 23
# A waiting job may hold a converted tensor in memory.
_MOST_JOBS = 64


def row_stride(width: int) -> int:
    """Return the bytes of a float32 row, which zeros pad to whole blocks and so whole panels."""
    return 4 * ceil_div(width, QUANT_BLOCK) * QUANT_BLOCK


def _padded(rows: Bytes, count: int, row_bytes: int) -> Bytes:
    if rows.shape != (count, row_bytes):
        rows = np.pad(rows, ((0, count - len(rows)), (0, row_bytes - rows.shape[1])))
    return np.ascontiguousarray(rows)


@dataclass(frozen=True)
class PackedMatrix:
    """Where a matrix lies in memory, as panels of blocks."""

    layout: WeightFormat
    address: int
    outputs: int
    inputs: int
    panels: int
    panel_bytes: int
    blocks: int
    bias: int | None


class _Piece(NamedTuple):
    """Some panels as [panel, header, bytes], and where their rows come from."""

    panels: Bytes
    first_panel: int
    read_rows: Callable[[slice], Bytes]


def _pieces(panels: Bytes, tensor: StoredTensor) -> Iterator[_Piece]:
    read_rows = tensor.row_reader()
    panels_at_once = max(1, _BYTES_AT_ONCE // panels[0].nbytes)
    for first in range(0, len(panels), panels_at_once):
        yield _Piece(panels[first : first + panels_at_once], first, read_rows)


class WeightLoader:
    """Loads each weight at its first use, which lays them out in the order of a step.

    The pool fills the matrices in the background, until `wait` returns.
    """

    def __init__(
        self,
        isa: Isa,
        precision: Precision,
        arena: Arena,
        pool: Executor,
        loaded: Mapping[str, PackedMatrix] | None = None,
    ) -> None:
        self._isa = isa
        self._precision = precision
        self._arena = arena
        self._pool = pool
        self._jobs: deque[Future[None]] = deque()
        self.matrices = dict(loaded or {})
        self._vectors: dict[tuple[StoredTensor, ...], int] = {}

    def vector(self, *tensors: StoredTensor) -> int:
        """Return the address of the tensors' rows, one after another, in float32."""
        if tensors not in self._vectors:
            self._vectors[tensors] = self._keep_rows([tensor.floats() for tensor in tensors])
        return self._vectors[tensors]

    def matrix(self, matrix: Matrix) -> PackedMatrix:
        if matrix.name not in self.matrices:
            self.matrices[matrix.name] = self._pack(matrix)
        return self.matrices[matrix.name]

    def wait(self, jobs_left: int = 0) -> None:
        while len(self._jobs) > jobs_left:
            self._jobs.popleft().result()

    def _pack(self, matrix: Matrix) -> PackedMatrix:
        layout = self._precision.layout(matrix.format)
        width = self._isa.panel_width
        blocks = ceil_div(matrix.inputs, QUANT_BLOCK)
        panels = row_stride(matrix.outputs) // 4 // width
        panel_bytes = layout.column_bytes(blocks) * width
        experts = len(matrix.stack)
        memory = self._arena.zeros(experts * panels * panel_bytes)
        targets = memory.reshape(experts, panels, -1, layout.header_and_blocks_bytes * width)
        pieces = (
            piece
            for tensor, target in zip(matrix.stack, targets, strict=True)
            for piece in _pieces(target, self._precision.converted(tensor))
        )
        kernel = compile_kernel(repack, Variant(self._isa, layout)).ctypes
        while job := list(islice(pieces, _BYTES_OF_A_JOB // _BYTES_AT_ONCE)):
            self._jobs.append(self._pool.submit(self._fill, job, layout, kernel))
            self.wait(_MOST_JOBS)
        return PackedMatrix(
            layout=layout,
            address=address(memory),
            outputs=matrix.outputs,
            inputs=matrix.inputs,
            panels=panels,
            panel_bytes=panel_bytes,
            blocks=blocks,
            bias=self._keep_rows([matrix.bias.floats()]) if matrix.bias else None,
        )

    def _fill(self, pieces: list[_Piece], layout: WeightFormat, kernel: Kernel) -> None:
        """Repack each piece's rows. Missing rows and inputs become zeros."""
        width = self._isa.panel_width
        for panels, first, read_rows in pieces:
            row_bytes = panels.shape[1] * stored_bytes(layout)
            rows = read_rows(slice(first * width, (first + len(panels)) * width))
            rows = _padded(plain_rows(rows, layout.name), len(panels) * width, row_bytes)
            arguments = RepackArguments(address(rows), row_bytes, address(panels), len(panels))
            record = np.array(arguments, np.int64)
            kernel(address(record), 0, 1, 0)

    def _keep_rows(self, arrays: list[NDArray[np.float32]]) -> int:
        width = arrays[0].shape[-1]
        rows = np.concatenate([array.reshape(-1, width) for array in arrays])
        padding = row_stride(width) // 4 - width
        return self._arena.keep(np.pad(rows, ((0, 0), (0, padding))).tobytes())
