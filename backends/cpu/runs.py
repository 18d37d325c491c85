"""Tells the recurrent kernels which rows take each sequence's state from which slot to which."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.recurrence import Run
from scheduler.step import Slice


class Runs:
    """See `kernels.recurrence` for the two tables."""

    def __init__(self, arena: Arena, capacity: int) -> None:
        self._chains = arena.zeros(capacity + 2, np.int64)
        self._runs = arena.zeros(capacity * len(Run._fields), np.int64)
        self.addresses = address(self._chains), address(self._runs)

    def load(self, step: list[Slice]) -> None:
        chains, row = [len(step), 0], 0
        fields: list[int] = []
        for piece in step:
            for (start, source), (end, target) in pairwise(piece.states):
                fields += Run(row, row := row + end - start, source, target)
            chains.append(len(fields) // len(Run._fields))
        self._chains[: len(chains)], self._runs[: len(fields)] = chains, fields
