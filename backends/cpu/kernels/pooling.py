"""Makes one vector of some of a prompt's rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from backends.cpu.kernels.jit import Kernel, Variant, helper
from backends.cpu.kernels.memory import float32s, read, share
from backends.cpu.kernels.rowset import row_count


class Pooled(NamedTuple):
    """The fields of `runtime.pooling.PooledRows`."""

    first: int
    end: int
    weight: int
    weight_step: int
    divisor: float
    takes_largest: int


POOLED_BYTES = 8 * len(Pooled._fields)


class PoolArguments(NamedTuple):
    rowset: int
    # For each output row, a `Pooled` for each of its vectors.
    records: int
    vectors: int
    source: int
    source_stride: int
    width: int
    output: int
    stride: int


@helper
def _pool(args: PoolArguments, pooled: Pooled, target: int) -> None:
    output = float32s(target)
    for index in range(args.width):
        output[index] = -np.inf if pooled.takes_largest else 0.0
    for row in range(pooled.first, pooled.end):
        source = float32s(args.source + row * args.source_stride)
        weight = np.float32(pooled.weight + (row - pooled.first) * pooled.weight_step)
        for index in range(args.width):
            if pooled.takes_largest:
                output[index] = np.maximum(output[index], source[index])
            else:
                output[index] += source[index] * weight
    for index in range(args.width):
        output[index] /= np.float32(pooled.divisor)


def pool(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(PoolArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for number in range(start * args.vectors, stop * args.vectors):
            row, vector = divmod(number, args.vectors)
            target = args.output + row * args.stride + 4 * vector * args.width
            _pool(args, read(Pooled, args.records + number * POOLED_BYTES), target)

    return kernel
