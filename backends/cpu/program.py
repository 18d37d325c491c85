"""Records kernel calls once, so that a step replays them without entering Python."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from backends.cpu.arena import Arena, address
from backends.cpu.kernels.executor import LONGEST_TASK_NS, Instruction
from backends.cpu.kernels.jit import Kernel, Variant, compile_kernel
from backends.cpu.kernels.memory import to_bytes


@dataclass(eq=False, frozen=True)
class Buffer:
    """Memory of a program. A reusable one is free again once nothing refers to this object."""

    address: int


class Cost(NamedTuple):
    """A rough time on one core. It decides how finely work is divided, and never a result."""

    unit_ns: float
    tasks_per_unit: int = 1
    fixed_ns: float = 0

    @staticmethod
    def long(tasks_per_unit: int) -> Cost:
        """Return the cost of units that may take any time, and so are cut as finely as possible."""
        return Cost(tasks_per_unit * LONGEST_TASK_NS, tasks_per_unit)


ONE_TASK = Cost(0, tasks_per_unit=0)


class _Stage:
    """The buffers that the calls since the last barrier use."""

    def __init__(self) -> None:
        self._read: set[int] = set()
        self._written: set[int] = set()

    def add(self, read: set[int], written: set[int]) -> bool:
        """Add a call's buffers. If they clash, start a new stage, and return True."""
        needs_earlier_result = bool(read & self._written)
        overwrites = bool(written & (self._read | self._written))
        clashes = needs_earlier_result or overwrites
        if clashes:
            self._read = set()
            self._written = set()
        self._read |= read
        self._written |= written
        return clashes


class Program:
    """A list of kernel calls, in stages. The calls of one stage may run side by side."""

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.instructions: list[Instruction] = []
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        # The units of the calls for adapters. While there are none, those calls add no barrier.
        self.adapted_rows = arena.zeros(1, np.int64)
        self._adapted_units = address(self.adapted_rows)
        self._stage = _Stage()
        self._adapted_stage = _Stage()

    def buffer(self, size: int, *, reusable: bool = True) -> Buffer:
        """Return memory for an intermediate result. Once it is dropped, later calls reuse it."""
        if not reusable:
            return Buffer(self.arena.reserve(size))
        spare = self._spare[size]
        buffer = Buffer(spare.pop() if spare else self.arena.reserve(size))
        weakref.finalize(buffer, spare.append, buffer.address)
        return buffer

    def call(
        self,
        kernel: Callable[[Variant], Kernel],
        variant: Variant,
        arguments: NamedTuple,
        units: int,
        cost: Cost,
        *,
        reads: Iterable[Buffer] = (),
        writes: Iterable[Buffer] = (),
    ) -> None:
        """Append a kernel call. It starts a new stage if its buffers clash with the last stage's.

        `units` is the address of the number of rows or sections, which changes from step to step.
        """
        read = {buffer.address for buffer in reads}
        written = {buffer.address for buffer in writes}
        is_for_adapters = units == self._adapted_units
        self.instructions.append(
            Instruction(
                kernel=compile_kernel(kernel, variant).address,
                arguments=self.arena.keep(to_bytes(arguments)),
                units=units,
                tasks_per_unit=cost.tasks_per_unit,
                fixed_ns=int(cost.fixed_ns),
                unit_ns=int(cost.unit_ns),
                starts_stage=not is_for_adapters and self._stage.add(read, written),
                starts_adapted_stage=self._adapted_stage.add(read, written),
            )
        )
