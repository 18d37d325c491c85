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
    "silu": ops.SILU,
    "swish": ops.SILU,
    "gelu_pytorch_tanh": ops.Activation("gelu"),
    "gelu_new": ops.Activation("gelu"),
}


def activation_of(activation: str | ops.Activation) -> ops.Activation:
    """Look up the activation that a config names. One that a family has made passes through."""
    if isinstance(activation, ops.Activation):
        return activation
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UnsupportedModelError(f"the activation {activation!r} is not one of {known}")
    return _ACTIVATIONS[activation]


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(rows)) * up(rows)), as in Llama."""

    width: int
    activation: str
    bias: bool = False

    def __call__(self, rows: Op, weights: Weights) -> Op:
        axis = Channels("mlp", self.width)
        matrix = partial(weights.matrix, bias=self.bias)
        gate = Linear(rows, matrix("gate_proj", self.width, rows.width, outputs_by=axis))
        up = Linear(rows, matrix("up_proj", self.width, rows.width, outputs_by=axis))
        down = matrix("down_proj", rows.width, self.width, inputs_by=axis)
        gated = ops.Gate(gate, up, activation_of(self.activation))
        return SumOverRanks(Linear(gated, down))


@dataclass(frozen=True)
class MixtureOfExperts:
    """`count` gated MLPs, of which a router picks `per_token` for each row."""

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
        """Return the router's logits."""
        # A router is tiny, and its small errors would swap whole experts.
        shape = self.count, rows.width
        return Linear(
            rows, weights.matrix("gate", *shape, bias=self.bias, least=Precision.AS_STORED)
        )

    def mix(self, rows: Op, scores: Op, weights: Weights, scales: StoredTensor | None = None) -> Op:
        """Return the weighted sum of the experts that `scores` pick."""
        copies = ops.ExpertDispatch(rows, scores, self.per_token, self.renormalise, scales)
        axis = Channels("experts", self.width)
        experts = partial((weights / "experts").experts, bias=self.bias)
        gate = Linear(
            copies, experts("gate_proj", self.count, self.width, rows.width, outputs_by=axis)
        )
        up = Linear(copies, experts("up_proj", self.count, self.width, rows.width, outputs_by=axis))
        down = experts("down_proj", self.count, rows.width, self.width, inputs_by=axis)
        gated = ops.Gate(gate, up, activation_of(self.activation))
        return SumOverRanks(ops.Combine(Linear(gated, down), copies))
