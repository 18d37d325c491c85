"""Makes one row of each prompt's rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from backends.cpu.kernels.jit import Kernel, Variant
from backends.cpu.kernels.memory import float32s, int64s, read, share
from backends.cpu.kernels.rowset import row_count


class AverageArguments(NamedTuple):
    rowset: int
    ranges: int  # For each output row, the first source row and the end.
    source: int
    output: int
    stride: int


def average(variant: Variant) -> Kernel:
    def kernel(arguments: int, task: int, tasks: int, scratch: int) -> None:
        args = read(AverageArguments, arguments)
        start, stop = share(row_count(args.rowset), task, tasks)
        for row in range(start, stop):
            first = int64s(args.ranges)[2 * row]
            end = int64s(args.ranges)[2 * row + 1]
            output = float32s(args.output + row * args.stride)
            width = args.stride // 4
            for index in range(width):
                output[index] = 0
            for taken in range(first, end):
                source = float32s(args.source + taken * args.stride)
                for index in range(width):
                    output[index] += source[index]
            for index in range(width):
                output[index] /= np.float32(end - first)

    return kernel
