"""Cuts a model into one smaller model for each rank, along the axes that its matrices declare."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.matrix import Axis, Heads, Matrix
from backends.models.ops import Attention, Columns, Linear, Op, Sinks
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.tensors import from_floats


def shard(decoder: Decoder, rank: int, size: int) -> Decoder:
    """Return one rank's decoder, and read no weights. Refuse a `size` that does not divide it."""
    for op in decoder.ops_of_type(Linear):
        if op.matrix.inputs_by and isinstance(op.source, Columns):
            raise StartupError(
                f"tensor_parallel_size {size} cannot split {op.matrix.name}, "
                "whose inputs are reordered (desc_act)"
            )

    # For each axis, the values that the formats of its matrices keep together.
    blocks: defaultdict[Axis | None, int] = defaultdict(lambda: 1)
    for matrix in (op.matrix for op in decoder.ops_of_type(Linear)):
        block = KERNEL_FORMATS[matrix.format].block_values
        blocks[matrix.inputs_by] = math.lcm(blocks[matrix.inputs_by], block)

    def share(axis: Axis, width: int, block: int) -> range:
        if isinstance(axis, Heads):
            return _share_of_heads(axis, width, block, rank, size)
        return _share_of_channels(width, blocks[axis], rank, size)

    def cut(matrix: Matrix) -> Matrix:
        if matrix.outputs_by:
            matrix = _cut_outputs(matrix, share(matrix.outputs_by, matrix.outputs, 1))
        if matrix.inputs_by:
            matrix = _cut_inputs(
                matrix, share(matrix.inputs_by, matrix.inputs, blocks[matrix.inputs_by]), rank
            )
        return matrix

    def rewrite(op: Op, inputs: dict[str, Op]) -> Op:
        if isinstance(op, Attention) and op.sinks and op.sinks.axis:
            heads = share(op.sinks.axis, op.heads, 1)
            return op.with_inputs(
                inputs, sinks=Sinks(op.sinks.scores.rows(slice(heads.start, heads.stop)))
            )
        return (
            op.with_inputs(inputs, matrix=cut(op.matrix))
            if isinstance(op, Linear)
            else op.with_inputs(inputs)
        )

    own = decoder.rewritten(rewrite)
    # Only the first rank samples, so the others end where the head would begin.
    return Decoder(own.selection, own.context_length) if rank else own


def _share_of_heads(axis: Heads, width: int, block: int, rank: int, size: int) -> range:
    if axis.kv_heads % size:
        fitting = [str(n) for n in range(1, axis.kv_heads + 1) if axis.kv_heads % n == 0]
        raise StartupError(
            f"tensor_parallel_size {size} does not divide the model's {axis.heads} attention "
            f"heads and {axis.kv_heads} KV heads; choose from {', '.join(fitting)}"
        )
    own = width // size
    if own % block:
        raise StartupError(
            f"tensor_parallel_size {size} gives each rank {own} values of attention output, "
            f"which splits the weights' blocks of {block}"
        )
    return range(rank * own, (rank + 1) * own)


def _share_of_channels(width: int, unit: int, rank: int, size: int) -> range:
    units = width // unit
    if units < size:
        raise StartupError(
            f"tensor_parallel_size {size} is too large: a layer that is {width} wide "
            f"has only {units} blocks of {unit} to share out"
        )
    return range(units * rank // size * unit, units * (rank + 1) // size * unit)


def _cut_outputs(matrix: Matrix, share: range) -> Matrix:
    rows = slice(share.start, share.stop)
    stack = tuple(tensor.rows(rows) for tensor in matrix.stack)
    bias = from_floats(matrix.bias.floats()[..., rows]) if matrix.bias else None
    return replace(matrix, stack=stack, bias=bias)


def _cut_inputs(matrix: Matrix, share: range, rank: int) -> Matrix:
    stack = tuple(tensor.columns(share) for tensor in matrix.stack)
    # The bias of a sum is added once.
    return replace(matrix, stack=stack, bias=None if rank else matrix.bias)
