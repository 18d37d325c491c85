"""Lets matrices whose columns are stored in another order, as by GPTQ, meet the right inputs."""

from __future__ import annotations

from dataclasses import replace

from backends.models.graph import AnyGraph
from backends.models.ops import Columns, Linear, Op


def with_inputs_in_order(graph: AnyGraph) -> AnyGraph:
    """Return the graph with a `Columns` op before each product that needs one."""
    if all(matrix.input_order is None for matrix in graph.matrices.values()):
        return graph
    # Matrices that read the same rows mostly have the same order too.
    reordered: dict[tuple[Op, bytes], Op] = {}

    def rewrite(op: Op, inputs: dict[str, Op]) -> Op:
        if not isinstance(op, Linear) or op.matrix.input_order is None:
            return op.with_inputs(inputs)
        order = op.matrix.input_order
        key = inputs["source"], order.tobytes()
        if key not in reordered:
            reordered[key] = Columns(inputs["source"], order)
        matrix = replace(op.matrix, input_order=None)
        return op.with_inputs(inputs | {"source": reordered[key]}, matrix=matrix)

    return graph.rewritten(rewrite)
