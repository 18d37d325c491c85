"""Which ops and weight formats have CUDA kernels. Imports neither torch nor Triton."""

from __future__ import annotations

import functools
import logging
from dataclasses import replace

from backends.contract.sizes import format_size
from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.matrix import Matrix
from backends.weights.tensors import FLOAT_FORMATS

log = logging.getLogger("tidemill.model")

_FORMATS = (*FLOAT_FORMATS, "Q8_0", "Q5_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")
_PLAIN_OPS = ops.Add | ops.ApplyFeatures | ops.Combine | ops.Embed | ops.Norm | ops.Select


def lacking(decoder: Decoder) -> list[str]:
    """What this model needs that has no kernel."""
    return sorted({name for op in decoder.ops if (name := _lacking(op))})


def _lacking(op: ops.Op) -> str | None:
    match op:
        case ops.Select(pooling=str()):
            return "pooling"
        case ops.Embed(by="position" | "segment") | ops.Attention(causal=False):
            return "an encoder's ops"
        case ops.Attention(sinks=ops.Sinks()):
            return "attention sinks"
        case ops.Attention(growth=ops.QueryGrowth()):
            return "growing queries"
        case ops.Attention():
            return "a partial rope" if op.rope and op.rope.width != op.head_dim else None
        case ops.Gate():
            return None if op.activation == ops.SILU else f"the {op.activation.name} gate"
        case ops.Dispatch():
            return "scaled experts" if op.scales else None
        case ops.Linear():
            return "experts with biases" if op.matrix.bias and len(op.matrix.stack) > 1 else None
    return None if isinstance(op, _PLAIN_OPS | ops.SumOverRanks) else type(op).__name__


def widened(decoder: Decoder) -> Decoder:
    """With float16 in place of the formats that only the CPU's kernels read."""
    others = [each for each in decoder.tensors if each.format not in _FORMATS]
    if not others:
        return decoder
    log.warning(
        "No CUDA kernel reads %s, so %d tensors are widened to float16: %s in place of %s",
        ", ".join(sorted({each.format for each in others})),
        len(others),
        format_size(sum(each.convert("F16").nbytes for each in others)),
        format_size(sum(each.nbytes for each in others)),
    )

    @functools.cache
    def widen(matrix: Matrix) -> Matrix:
        stack = tuple(each.convert("F16") for each in matrix.stack)
        return matrix if matrix.format in _FORMATS else replace(matrix, stack=stack)

    def change(op: ops.Op, inputs: dict[str, ops.Op]) -> ops.Op:
        matrices = {
            name: widen(each) for name, each in vars(op).items() if isinstance(each, Matrix)
        }
        return op.on(inputs, **matrices)

    return decoder.rewritten(change)
