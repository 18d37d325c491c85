"""The ops on a CPU. Evaluating one records its kernels in a program; nothing runs yet."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from backends.cpu.ops import attention, elementwise, experts, linear, recurrent, rowwise
from backends.cpu.ops.recorder import Recorder
from backends.cpu.rows import Rows
from backends.models import ops

_HANDLERS: dict[type[ops.Op], Callable[..., Rows]] = {
    ops.Add: elementwise.add,
    ops.ApplyFeatures: rowwise.apply_features,
    ops.Attention: attention.attend,
    ops.Combine: experts.combine,
    ops.Convolve: recurrent.convolve,
    ops.DeltaRule: recurrent.delta_rule,
    ops.Dispatch: experts.dispatch,
    ops.Embed: rowwise.embed,
    ops.Gate: elementwise.gate,
    ops.Gelu: elementwise.gelu,
    ops.HeadNorm: rowwise.norm_heads,
    ops.LayerNorm: rowwise.layer_norm,
    ops.Linear: linear.linear,
    ops.Norm: rowwise.norm,
    ops.Scale: elementwise.scale,
    ops.SharedAttention: attention.attend_again,
    ops.SoftCap: elementwise.cap,
    ops.SumOverRanks: rowwise.sum_over_ranks,
    ops.Weigh: elementwise.weigh,
}


def handlers(recorder: Recorder) -> dict[type[ops.Op], Callable[..., Rows]]:
    return {kind: partial(handler, recorder) for kind, handler in _HANDLERS.items()}
