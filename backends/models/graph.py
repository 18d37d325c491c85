"""A graph of ops, with typed inputs, named outputs and named matrices.

A model is a few graphs: always a `Decoder`, and for a model that sees an `Encoder` too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from backends.models.matrix import Matrix
from backends.models.ops import Embed, ExpertDispatch, Input, Op, Select
from backends.weights.tensors import StoredTensor

AnyOp = TypeVar("AnyOp", bound=Op)


@dataclass(frozen=True)
class Tokens:
    """An input of one integer for each token: its id, its position or its segment."""


@dataclass(frozen=True)
class FloatRows:
    """An input of float32 rows."""

    width: int


class Graph:
    """The ops that some outputs are computed from, in the order in which they run."""

    def __init__(self, outputs: Mapping[str, Op]) -> None:
        self.outputs = dict(outputs)
        self.ops = ancestry(*outputs.values())
        self.inputs = _inputs_of(self.ops)
        self.matrices = _matrices_of(self.ops)
        # How many ops read each result. Being an output counts as one more.
        self.uses = Counter(outputs.values())
        for op in self.ops:
            self.uses.update(op.inputs.values())

    @property
    def tensors(self) -> list[StoredTensor]:
        """The graph's weights, each listed once even if several ops read it."""
        by_identity = {id(tensor): tensor for op in self.ops for tensor in op.tensors}
        return list(by_identity.values())

    def ops_of_type(self, kind: type[AnyOp]) -> list[AnyOp]:
        """Return the ops of one type, in order."""
        return [op for op in self.ops if isinstance(op, kind)]

    def may_overwrite(self, op: Op) -> bool:
        """Return whether the reader of an op's result is alone in needing its memory."""
        return self.uses[op] == 1 and not isinstance(op, ExpertDispatch | Select)

    def rewritten(self, rewrite: Callable[[Op, dict[str, Op]], Op]) -> Self:
        """Return a copy of the graph in which every op has been replaced.

        `rewrite` gets each op in turn with its new inputs, and returns the op's replacement.
        """
        replacements: dict[Op, Op] = {}
        for op in self.ops:
            inputs = {name: replacements[source] for name, source in op.inputs.items()}
            replacements[op] = rewrite(op, inputs)
        return self._with_outputs({name: replacements[op] for name, op in self.outputs.items()})

    def _with_outputs(self, outputs: Mapping[str, Op]) -> Self:
        return type(self)(outputs)


AnyGraph = TypeVar("AnyGraph", bound=Graph)


def ancestry(*results: Op, since: int = 0) -> list[Op]:
    """Return these ops and all that they are computed from, back to the serial number `since`."""
    reached = set(results)
    unvisited = list(reached)
    while unvisited:
        for source in unvisited.pop().inputs.values():
            if source.serial >= since and source not in reached:
                reached.add(source)
                unvisited.append(source)
    return sorted(reached, key=lambda op: op.serial)


def _inputs_of(ops: list[Op]) -> dict[str, Tokens | FloatRows]:
    inputs: dict[str, Tokens | FloatRows] = {}
    for op in ops:
        if isinstance(op, Embed):
            inputs[op.by] = Tokens()
        elif isinstance(op, Input):
            if op.name in inputs:
                raise ValueError(f"two inputs have the name {op.name}")
            inputs[op.name] = FloatRows(op.columns)
    return inputs


def _matrices_of(ops: list[Op]) -> dict[str, Matrix]:
    matrices: dict[str, Matrix] = {}
    for op in ops:
        for matrix in op.matrices:
            if matrices.setdefault(matrix.name, matrix) is not matrix:
                raise ValueError(f"two matrices have the name {matrix.name}")
    return matrices
