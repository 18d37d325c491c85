"""The ops on a GPU. Each handler takes the `Launcher`, the op and its inputs' rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from backends.cuda.merging import Part, Products
from backends.cuda.ops import products, rowwise, stateful
from backends.cuda.ops.launcher import Launcher, Rows
from backends.models import ops

_HANDLERS: Mapping[type[ops.Op], Callable[..., Rows]] = {
    ops.Add: rowwise.add,
    ops.ApplyFeatures: rowwise.apply_features,
    ops.Attention: stateful.attend,
    ops.Combine: products.combine,
    ops.Convolve: stateful.convolve,
    ops.DeltaRule: stateful.delta_rule,
    ops.Dispatch: products.dispatch,
    ops.Embed: rowwise.embed,
    ops.Gate: rowwise.gate,
    ops.Gelu: rowwise.gelu,
    ops.HeadNorm: rowwise.norm,
    ops.LayerNorm: rowwise.norm,
    ops.Linear: products.linear,
    ops.Norm: rowwise.norm,
    ops.Scale: rowwise.scale,
    ops.SharedAttention: stateful.attend_again,
    ops.SoftCap: rowwise.soft_cap,
    ops.SumOverRanks: rowwise.sum_over_ranks,
    ops.Weigh: rowwise.weigh,
    Part: products.part,
    Products: products.linear,
}


def handlers(launcher: Launcher) -> Mapping[type[ops.Op], Callable[..., Rows]]:
    return {kind: partial(handler, launcher) for kind, handler in _HANDLERS.items()}
