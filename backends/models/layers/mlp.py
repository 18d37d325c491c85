"""Gated MLPs, dense and as a mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.matrix import Channels
from backends.models.ops import Linear, Op, SumOverRanks
from backends.models.weights import Weights
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), ops.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), ops.Activation("gelu")),
}


def activation_of(name: str | ops.Activation) -> ops.Activation:
    if isinstance(name, str) and name not in _ACTIVATIONS:
        raise UnsupportedModelError(
            f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name] if isinstance(name, str) else name


@dataclass(frozen=True)
class GatedMlp:
    width: int
    activation: str
    bias: bool = False

    def __call__(self, rows: Op, weights: Weights) -> Op:
        axis, shape = Channels("mlp", self.width), (self.width, rows.width)
        gate, up = (
            Linear(rows, weights.matrix(name, *shape, bias=self.bias, outputs_by=axis))
            for name in ("gate_proj", "up_proj")
        )
        down = weights.matrix("down_proj", rows.width, self.width, bias=self.bias, inputs_by=axis)
        return SumOverRanks(Linear(ops.Gate(gate, up, activation_of(self.activation)), down))


@dataclass(frozen=True)
class MixtureOfExperts:
    count: int
    per_token: int
    width: int
    activation: str | ops.Activation
    renormalise: bool
    bias: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.per_token <= self.count:
            message = f"{self.per_token} experts a token cannot be chosen from {self.count}"
            raise StartupError(message)

    def __call__(self, rows: Op, weights: Weights) -> Op:
        return self.mix(rows, self.scores(rows, weights), weights)

    def scores(self, rows: Op, weights: Weights) -> Op:
        # A router is tiny, and its small errors would swap whole experts.
        shape = self.count, rows.width
        return Linear(
            rows, weights.matrix("gate", *shape, bias=self.bias, least=Precision.AS_STORED)
        )

    def mix(self, rows: Op, scores: Op, weights: Weights, scales: StoredTensor | None = None) -> Op:
        copies = ops.Dispatch(rows, scores, self.per_token, self.renormalise, scales)
        axis = Channels("experts", self.width)
        experts = partial((weights / "experts").experts, bias=self.bias)
        gate, up = (
            Linear(copies, experts(name, self.count, self.width, rows.width, outputs_by=axis))
            for name in ("gate_proj", "up_proj")
        )
        down = experts("down_proj", self.count, rows.width, self.width, inputs_by=axis)
        gated = ops.Gate(gate, up, activation_of(self.activation))
        return SumOverRanks(ops.Combine(Linear(gated, down), copies))
