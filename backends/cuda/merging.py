"""Lets the products of one input, such as queries, keys and values, share a launch."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from backends.cuda.layouts import LAYOUTS
from backends.models.decoder import Decoder
from backends.models.matrix import Matrix
from backends.models.ops import Linear, Op, Shape


@dataclass(eq=False, repr=False)
class Products(Op):
    """Several products of the same rows, side by side."""

    source: Op
    matrices: tuple[Matrix, ...]

    def _shape(self) -> Shape:
        return sum(matrix.outputs for matrix in self.matrices), self.source.rows


@dataclass(eq=False, repr=False)
class Part(Op):
    """One of the products."""

    source: Products
    index: int

    def _shape(self) -> Shape:
        return self.source.matrices[self.index].outputs, self.source.rows

    @property
    def start(self) -> int:
        return sum(matrix.outputs for matrix in self.source.matrices[: self.index])


def merge_products(decoder: Decoder) -> Decoder:
    groups: dict[object, list[Linear]] = defaultdict(list)
    for op in decoder.each(Linear):
        if not op.addend:
            name = op.matrix.format
            groups[op.source, len(op.matrix.stack), name in LAYOUTS and name].append(op)
    group_of = {op: group for group in groups.values() if len(group) > 1 for op in group}
    merged: dict[Op, Products] = {}

    def change(op: Op, inputs: dict[str, Op]) -> Op:
        if not (isinstance(op, Linear) and (group := group_of.get(op))):
            return op.on(inputs)
        if op is group[0]:
            merged[op] = Products(inputs["source"], tuple(each.matrix for each in group))
        return Part(merged[group[0]], group.index(op))

    return decoder.rewritten(change)
