"""Lets the products of one input, such as queries, keys and values, share a launch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from backends.cuda.layouts import LAYOUTS
from backends.models.graph import AnyGraph
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op, Shape


@dataclass(eq=False, repr=False)
class Products(Op):
    """Several products of the same rows, side by side."""

    source: Op
    parts: tuple[Matrix, ...]

    def _shape(self) -> Shape:
        return sum(matrix.outputs for matrix in self.parts), self.source.row_origin

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return self.parts


@dataclass(eq=False, repr=False)
class Part(Op):
    """The columns of one of the products."""

    source: Products
    index: int

    def _shape(self) -> Shape:
        return self.source.matrices[self.index].outputs, self.source.row_origin

    @property
    def start(self) -> int:
        return sum(matrix.outputs for matrix in self.source.matrices[: self.index])


def merge_products(graph: AnyGraph) -> AnyGraph:
    """Replace the `Linear` ops that read the same rows by one `Products`, and a `Part` for each."""
    group_of = {op: group for group in _mergeable_groups(graph.ops_of_type(Linear)) for op in group}
    merged: dict[Op, Products] = {}

    def rewrite(op: Op, inputs: dict[str, Op]) -> Op:
        if not isinstance(op, Linear) or op not in group_of:
            return op.with_inputs(inputs)
        group = group_of[op]
        first = group[0]
        if op is first:
            merged[first] = Products(inputs["source"], tuple(linear.matrix for linear in group))
        return Part(merged[first], group.index(op))

    return graph.rewritten(rewrite)


def _mergeable_groups(linears: list[Linear]) -> list[list[Linear]]:
    groups: dict[object, list[Linear]] = defaultdict(list)
    for op in linears:
        if op.addend:
            continue
        # All float formats become the compute type, so they merge with each other.
        stored_as = op.matrix.format if op.matrix.format in LAYOUTS else "floats"
        groups[op.source, len(op.matrix.stack), stored_as].append(op)
    return [group for group in groups.values() if len(group) > 1]
