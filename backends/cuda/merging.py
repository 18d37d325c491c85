"""Lets the products of one input, such as queries, keys and values, share a launch."""

from __future__ import annotations

from dataclasses import dataclass

from backends.cuda.weights import FLOAT_FORMATS
from backends.models.decoder import Decoder
from backends.models.matrix import Matrix
from backends.models.ops import Attention, Gate, Linear, Op, Shape


@dataclass(eq=False, repr=False)
class Products(Op):
    """Several products of the same rows, side by side."""

    source: Op
    matrices: tuple[Matrix, ...]

    def _shape(self) -> Shape:
        return sum(matrix.outputs for matrix in self.matrices), self.source.rows


@dataclass(eq=False, repr=False)
class Part(Op):
    """Stands for one of the products, and evaluates to all: its only reader takes them together."""

    source: Products
    index: int

    def _shape(self) -> Shape:
        return self.source.matrices[self.index].outputs, self.source.rows


def merge_products(decoder: Decoder) -> Decoder:
    def change(op: Op, inputs: dict[str, Op]) -> Op:
        products = [
            each for each in inputs.values() if isinstance(each, Linear) and not each.addend
        ]
        if not (
            isinstance(op, Attention | Gate)
            and len(products) == len(inputs)
            and all(decoder.uses[each] == 1 for each in op.inputs.values())
            and len({(each.source, *_layout(each.matrix)) for each in products}) == 1
        ):
            return op.on(inputs)
        merged = Products(products[0].source, tuple(each.matrix for each in products))
        return op.on({name: Part(merged, index) for index, name in enumerate(inputs)})

    return decoder.rewritten(change)


def _layout(matrix: Matrix) -> tuple[int, str]:
    return len(matrix.stack), "float" if matrix.format in FLOAT_FORMATS else matrix.format
