"""The ops on a CPU. Evaluating one records its kernels in a program; nothing runs yet."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from backends.cpu.ops import attention, experts, linear, rowwise
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import Rows
from backends.models import ops

_HANDLERS: dict[type[ops.Op], Callable[..., Rows]] = {
    ops.Add: rowwise.add,
    ops.ApplyFeatures: rowwise.apply_features,
    ops.Attention: attention.attend,
    ops.Combine: experts.combine,
    ops.Dispatch: experts.dispatch,
    ops.Embed: rowwise.embed,
    ops.Gate: rowwise.gate,
    ops.Linear: linear.linear,
    ops.Norm: rowwise.norm,
    ops.SumOverRanks: rowwise.sum_over_ranks,
}


def handlers(recorder: Recorder) -> dict[type[ops.Op], Callable[..., Rows]]:
    return {kind: partial(handler, recorder) for kind, handler in _HANDLERS.items()}
