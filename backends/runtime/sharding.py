"""Cuts a model into one smaller model for each rank, along the axes that its matrices declare."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.matrix import Axis, Heads, Matrix
from backends.models.ops import Linear, Op
from backends.weights.tensors import KERNEL_FORMATS, StoredTensor, from_floats


def shard(decoder: Decoder, rank: int, size: int) -> Decoder:
    """Reads no weights. Raises `StartupError` if the model cannot be cut `size` ways."""
    # For each axis, the values that the formats of its matrices keep together.
    blocks: defaultdict[Axis | None, int] = defaultdict(lambda: 1)
    for matrix in (op.matrix for op in decoder.each(Linear)):
        block, _ = KERNEL_FORMATS[matrix.format]
        blocks[matrix.inputs_by] = math.lcm(blocks[matrix.inputs_by], block)

    def share(axis: Axis, width: int, block: int) -> range:
        if isinstance(axis, Heads):
            return _share_of_heads(axis, width, block, rank, size)
        return _share_of_channels(width, blocks[axis], rank, size)

    def cut(matrix: Matrix) -> Matrix:
        if axis := matrix.outputs_by:
            matrix = _cut_outputs(matrix, share(axis, matrix.outputs, 1))
        if axis := matrix.inputs_by:
            matrix = _cut_inputs(matrix, share(axis, matrix.inputs, blocks[axis]), rank)
        return matrix

    def change(op: Op, inputs: dict[str, Op]) -> Op:
        return op.on(inputs, matrix=cut(op.matrix)) if isinstance(op, Linear) else op.on(inputs)

    own = decoder.rewritten(change)
    # Only the first rank samples, so the others end where the head would begin.
    return Decoder(own.selection, own.context_length) if rank else own


def _share_of_heads(axis: Heads, width: int, block: int, rank: int, size: int) -> range:
    if axis.kv_heads % size:
        fitting = [str(n) for n in range(1, axis.kv_heads + 1) if axis.kv_heads % n == 0]
        raise StartupError(
            f"tensor_parallel_size {size} does not divide the model's {axis.heads} attention "
            f"heads and {axis.kv_heads} KV heads; choose from {', '.join(fitting)}"
        )
    if (own := width // size) % block:
        raise StartupError(
            f"tensor_parallel_size {size} gives each rank {own} values of attention output, "
            f"which splits the weights' blocks of {block}"
        )
    return range(rank * own, (rank + 1) * own)


def _share_of_channels(width: int, unit: int, rank: int, size: int) -> range:
    if (units := width // unit) < size:
        raise StartupError(
            f"tensor_parallel_size {size} is too large: a layer that is {width} wide "
            f"has only {units} blocks of {unit} to share out"
        )
    return range(units * rank // size * unit, units * (rank + 1) // size * unit)


def _cut_outputs(matrix: Matrix, share: range) -> Matrix:
    rows, bias = slice(share.start, share.stop), matrix.bias

    def cut(tensor: StoredTensor) -> StoredTensor:
        return StoredTensor(tensor.format, (len(share), matrix.inputs), lambda: tensor.read()[rows])

    own_bias = bias and from_floats(bias.floats()[rows])
    return replace(matrix, stack=tuple(map(cut, matrix.stack)), bias=own_bias)


def _cut_inputs(matrix: Matrix, share: range, rank: int) -> Matrix:
    values, size = KERNEL_FORMATS[matrix.format]
    columns = slice(share.start // values * size, share.stop // values * size)

    def cut(tensor: StoredTensor) -> StoredTensor:
        shape = matrix.outputs, len(share)
        return StoredTensor(tensor.format, shape, lambda: tensor.read()[:, columns].copy())

    # The bias of a sum is added once.
    return replace(matrix, stack=tuple(map(cut, matrix.stack)), bias=None if rank else matrix.bias)
