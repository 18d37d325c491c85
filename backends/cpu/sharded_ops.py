"""The CPU's operations on one rank: the program stops wherever partial sums must be added."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

from backends.cpu.ops import CpuOps, Rows
from backends.cpu.program import Program
from backends.cpu.team import Team
from backends.cpu.weights import PackedMatrix
from backends.runtime.group import Group


@dataclass(frozen=True)
class _Reduction:
    after: int  # This many instructions come before it.
    partial: torch.Tensor


class ShardedCpuOps(CpuOps):
    def __init__(self, group: Group, program: Program, *rest: Any) -> None:
        super().__init__(program, *rest)
        self._group = group
        self._reductions: list[_Reduction] = []
        self._no_residual: Rows | None = None

    def linear(self, rows: Rows, matrix: PackedMatrix, residual: Rows | None = None) -> Rows:
        if residual is None:
            return super().linear(rows, matrix)
        return self._reduced(super().linear(rows, matrix, self._added_once(residual)))

    def combine(self, expert_rows: Rows, residual: Rows) -> Rows:
        return self._reduced(super().combine(expert_rows, self._added_once(residual)))

    def run_layers(self, team: Team, rows: int) -> int:
        """Run up to the last reduction, and return the instruction to go on from."""
        start = 0
        for reduction in self._reductions:
            team.run(start, reduction.after)
            self._group.sum(reduction.partial[:rows])
            start = reduction.after
        return start

    def _added_once(self, residual: Rows) -> Rows:
        if self._group.rank == 0:
            return residual
        if self._no_residual is None:
            size = residual.rowset.capacity * residual.stride
            zeros = self._program.buffer(size, reusable=False)
            self._no_residual = Rows(zeros, residual.width, residual.rowset)
        return self._no_residual

    def _reduced(self, rows: Rows) -> Rows:
        capacity = rows.rowset.capacity
        memory = (ctypes.c_char * (capacity * rows.stride)).from_address(rows.address)
        partial = torch.frombuffer(memory, dtype=torch.float32).view(capacity, -1)
        self._reductions.append(_Reduction(len(self._program.instructions), partial))
        return rows
