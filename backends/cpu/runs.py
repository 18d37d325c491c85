"""Tells the recurrent kernels which rows take each sequence's state from which slot to which."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.recurrence import Run
from scheduler.step import Slice


class Runs:
    """The two tables that `kernels.recurrence` describes: a step's runs, and each slice's chain."""

    def __init__(self, arena: Arena, capacity: int) -> None:
        self._chains = arena.zeros(capacity + 2, np.int64)
        self._runs = arena.zeros(capacity * len(Run._fields), np.int64)
        self.addresses = address(self._chains), address(self._runs)

    def load(self, step: list[Slice]) -> None:
        chains = [len(step), 0]
        fields: list[int] = []
        first_row = 0
        for slice_ in step:
            for (start, source), (end, target) in pairwise(slice_.states):
                end_row = first_row + end - start
                fields += Run(first_row, end_row, source, target)
                first_row = end_row
            chains.append(len(fields) // len(Run._fields))
        self._chains[: len(chains)] = chains
        self._runs[: len(fields)] = fields
