"""Runs a program on one rank, stopping wherever the ranks' partial sums must be added."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import torch

from backends.cpu.ops.recorder import Reduction
from backends.cpu.team import Team
from backends.runtime.group import Group


class Reductions:
    """The all-reduces of a program, each with a tensor over the rows that it adds up."""

    def __init__(self, group: Group, reductions: Iterable[Reduction]) -> None:
        self._group = group
        self._stops = [(reduction, _as_tensor(reduction)) for reduction in reductions]

    def run(self, team: Team, tokens: int) -> int:
        """Run up to the last reduction, and return the instruction to go on from."""
        start = 0
        for reduction, partial in self._stops:
            team.run(start, reduction.instruction)
            self._group.sum(partial[: tokens * reduction.rowset.copies])
            start = reduction.instruction
        return start


def _as_tensor(reduction: Reduction) -> torch.Tensor:
    capacity = reduction.rowset.capacity
    memory = (ctypes.c_char * (capacity * reduction.stride)).from_address(reduction.address)
    return torch.frombuffer(memory, dtype=torch.float32).view(capacity, -1)
