"""Folds additions into the products before them. The meaning of the graph stays."""

from __future__ import annotations

from backends.models.graph import AnyGraph, ancestry
from backends.models.ops import Add, Combine, Linear, Op, SumOverRanks
from backends.runtime.group import Group


def fuse(graph: AnyGraph, group: Group) -> AnyGraph:
    """Return the graph that one rank of `group` runs."""
    if group.size == 1:
        return _fold_additions(_drop_sums(graph))
    return _fold_additions(_add_before_sums(graph, group.rank))


def _drop_sums(graph: AnyGraph) -> AnyGraph:
    def rewrite(op: Op, inputs: dict[str, Op]) -> Op:
        return inputs["source"] if isinstance(op, SumOverRanks) else op.with_inputs(inputs)

    return graph.rewritten(rewrite)


def _add_before_sums(graph: AnyGraph, rank: int) -> AnyGraph:
    """Turn `residual + sum(parts)` into a sum in which the first rank's part has the residual."""

    def rewrite(op: Op, inputs: dict[str, Op]) -> Op:
        if not isinstance(op, Add) or graph.uses[op.right] > 1:
            return op.with_inputs(inputs)
        residual = inputs["left"]
        total = inputs["right"]
        if not isinstance(total, SumOverRanks):
            return op.with_inputs(inputs)
        # The other ranks must still compute the residual, or they would miss the sums behind it.
        if op.left not in ancestry(op.right, since=op.left.serial):
            return op.with_inputs(inputs)
        return SumOverRanks(residual + total.source if rank == 0 else total.source)

    return graph.rewritten(rewrite)


def _fold_additions(graph: AnyGraph) -> AnyGraph:
    """Turn `product + rows` into a product with an addend, where nothing else reads the product."""

    def rewrite(op: Op, inputs: dict[str, Op]) -> Op:
        if not isinstance(op, Add):
            return op.with_inputs(inputs)
        for side, other_side in (("right", "left"), ("left", "right")):
            product = inputs[side]
            takes_addend = isinstance(product, Linear | Combine) and product.addend is None
            if takes_addend and graph.uses[op.inputs[side]] == 1:
                return product.with_inputs({"addend": inputs[other_side]})
        return op.with_inputs(inputs)

    return graph.rewritten(rewrite)
