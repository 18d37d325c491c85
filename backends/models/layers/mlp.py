"""MLPs, dense and as a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.models import ops
from backends.models.matrix import Channels
from backends.models.ops import Linear, Op, SumOverRanks
from backends.models.weights import Weights
from backends.weights.quantising import Precision
from backends.weights.tensors import StoredTensor, from_floats

_ACTIVATIONS = {
    "silu": ops.SILU,
    "swish": ops.SILU,
    "gelu_pytorch_tanh": ops.Activation("gelu"),
    "gelu_new": ops.Activation("gelu"),
    "gelu": ops.Activation("erf_gelu"),
}
# An MLP with this activation has no gate: it squares what is positive in `up`.
SQUARED_RELU = "relu2"


def activation_of(activation: str | ops.Activation) -> ops.Activation:
    """Look up the activation that a config names. One that a family has made passes through."""
    if isinstance(activation, ops.Activation):
        return activation
    if activation not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UnsupportedModelError(f"the activation {activation!r} is not one of {known}")
    return _ACTIVATIONS[activation]


def _widened(project: Callable[[str], Op], activation: str | ops.Activation) -> Op:
    """Return an MLP's hidden rows, given the function that makes a projection by its name."""
    if activation == SQUARED_RELU:
        up = project("up_proj")
        return ops.Gate(up, up, ops.Activation("relu"))
    return ops.Gate(project("gate_proj"), project("up_proj"), activation_of(activation))


@dataclass(frozen=True)
class GatedMlp:
    """down(activation(gate(rows)) * up(rows)), as in Llama. A squared ReLU is its own gate."""

    width: int
    activation: str
    bias: bool = False

    def __call__(self, rows: Op, weights: Weights) -> Op:
        axis = Channels("mlp", self.width)
        matrix = partial(weights.matrix, bias=self.bias)

        def project(name: str) -> Op:
            return Linear(rows, matrix(name, self.width, rows.width, outputs_by=axis))

        hidden = _widened(project, self.activation)
        down = matrix("down_proj", rows.width, self.width, inputs_by=axis)
        return SumOverRanks(Linear(hidden, down))


@dataclass(frozen=True)
class SigmoidRouter:
    """The settings of `ops.SigmoidRouting`, and where a layer has its bias, if it has one."""

    bias_name: str | None = "gate.e_score_correction_bias"
    groups: int = 1
    kept_groups: int = 1
    epsilon: float = 1e-20

    def routing(self, count: int, weights: Weights) -> ops.SigmoidRouting:
        no_bias = from_floats(np.zeros(count, np.float32))
        bias = weights.tensor(self.bias_name, count) if self.bias_name else no_bias
        return ops.SigmoidRouting(bias, self.groups, self.kept_groups, self.epsilon)

    def candidates(self, count: int) -> int:
        """Return how many of `count` experts are left to choose from in the kept groups."""
        if self.groups == 1:
            return count
        if self.groups < 1 or count % self.groups or count == self.groups:
            raise StartupError(f"{count} experts cannot form {self.groups} groups")
        return count // self.groups * min(self.kept_groups, self.groups)


@dataclass(frozen=True)
class MixtureOfExperts:
    """`count` MLPs, of which a router picks `per_token` for each row."""

    count: int
    per_token: int
    width: int
    activation: str | ops.Activation
    renormalise: bool
    bias: bool = False
    # Without one, the routing weights are a softmax.
    sigmoid: SigmoidRouter | None = None
    # A factor on all routing weights.
    scale: float = 1.0

    def __post_init__(self) -> None:
        candidates = self.sigmoid.candidates(self.count) if self.sigmoid else self.count
        if not 0 < self.per_token <= candidates:
            message = f"{self.per_token} experts a token cannot be chosen from {candidates}"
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
        """Return the weighted sum of the experts that `scores` pick, each with any own scale."""
        if self.scale != 1:
            own_scales = scales.floats() if scales else np.ones(self.count, np.float32)
            scales = from_floats(own_scales * self.scale)
        routing = self.sigmoid.routing(self.count, weights) if self.sigmoid else None
        copies = ops.ExpertDispatch(rows, scores, self.per_token, self.renormalise, scales, routing)
        axis = Channels("experts", self.width)
        experts = partial((weights / "experts").experts, bias=self.bias)

        def project(name: str) -> Op:
            matrix = experts(name, self.count, self.width, rows.width, outputs_by=axis)
            return Linear(copies, matrix)

        hidden = _widened(project, self.activation)
        down = experts("down_proj", self.count, rows.width, self.width, inputs_by=axis)
        return SumOverRanks(ops.Combine(Linear(hidden, down), copies))


@dataclass(frozen=True)
class WithSharedExpert:
    """A mixture of experts, beside an MLP that every token uses."""

    routed: Callable[[Op, Weights], Op]
    shared: GatedMlp

    def __call__(self, rows: Op, weights: Weights) -> Op:
        if not self.shared.width:
            return self.routed(rows, weights)
        return self.shared(rows, weights / "shared_experts") + self.routed(rows, weights)
