"""A graph that turns the float rows of one item, such as a picture's patches, into features."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.models.graph import FloatRows, Graph
from backends.models.ops import ApplyFeatures, Input, MergeRows, NgramEmbed, Op, Select
from backends.models.ops.stateful import Stateful

# float32 arrays of [row, width], by the names of a graph's inputs or outputs.
NamedRows: TypeAlias = Mapping[str, NDArray[np.float32]]


class Encoder(Graph):
    """A graph that sees all of an item's rows in one run, and keeps nothing between runs."""

    def __init__(self, outputs: Mapping[str, Op]) -> None:
        super().__init__(outputs)
        if not all(isinstance(kind, FloatRows) for kind in self.inputs.values()):
            raise ValueError("an encoder's inputs are float rows")
        for op in self.ops:
            if isinstance(op, Stateful | ApplyFeatures | NgramEmbed | Select):
                raise ValueError(f"{type(op).__name__} needs the sequences of a decoder")
        for output in outputs.values():
            if not all(isinstance(op, MergeRows) for op in output.row_origin):
                raise ValueError("an encoder's outputs cannot be dispatched rows")

    @property
    def least_rows(self) -> int:
        """The fewest rows that a run can have. Every run has a multiple of them."""
        merged = [op.input_rows_per_row for op in self.ops_of_type(MergeRows)]
        return math.lcm(*merged)

    def blank_inputs(self) -> NamedRows:
        """Return the smallest inputs that the graph takes, filled with zeros."""
        rows = self.least_rows
        return {op.name: np.zeros((rows, op.width), np.float32) for op in self.ops_of_type(Input)}

    def count_rows(self, inputs: NamedRows) -> int:
        """Return the number of rows in a run's inputs, or raise if they do not fit the graph."""
        count = len(next(iter(inputs.values())))
        given = {name: rows.shape for name, rows in inputs.items()}
        expected = {op.name: (count, op.width) for op in self.ops_of_type(Input)}
        if given != expected:
            raise ValueError(f"the encoder takes {expected}, not {given}")
        if not count or count % self.least_rows:
            raise ValueError(f"the encoder takes a multiple of {self.least_rows} rows, not {count}")
        return count


class EncoderRunner(Protocol):
    """An encoder that is loaded onto some hardware."""

    # Names the arithmetic, as a decoder's fingerprint does.
    fingerprint: str

    def run(self, inputs: NamedRows, raise_if_cancelled: Callable[[], None]) -> NamedRows:
        """Compute the outputs for one item. `raise_if_cancelled` raises to stop the work."""

    def close(self) -> None:
        """Give the weights' memory back. No run may be under way."""
