"""The parts of a classic transformer, which BERT and vision towers are built from."""

from __future__ import annotations

import numpy as np

from backends.contract.errors import UnsupportedModelError
from backends.models.ops import LayerNorm, Linear, Op
from backends.models.weights import Weights
from backends.weights.tensors import from_floats

_IS_APPROXIMATE = {"gelu": False, "gelu_new": True, "gelu_pytorch_tanh": True}


def dense(rows: Op, weights: Weights, name: str, outputs: int) -> Op:
    """Return a linear layer with a bias."""
    return Linear(rows, weights.matrix(name, outputs, rows.width, bias=True))


def layer_norm(rows: Op, weights: Weights, epsilon: float, *, has_bias: bool = True) -> Op:
    # The oldest checkpoints have TensorFlow's names.
    weight_name, bias_name = ("gamma", "beta") if weights.has("gamma") else ("weight", "bias")
    weight = weights.tensor(weight_name, rows.width)
    if not has_bias:
        return LayerNorm(rows, weight, from_floats(np.zeros(rows.width, np.float32)), epsilon)
    return LayerNorm(rows, weight, weights.tensor(bias_name, rows.width), epsilon)


def is_approximate_gelu(activation: str) -> bool:
    """Return whether a config's activation is the GELU with tanh. Refuse any that is no GELU."""
    if activation not in _IS_APPROXIMATE:
        known = ", ".join(_IS_APPROXIMATE)
        raise UnsupportedModelError(f"the activation {activation!r} is not one of {known}")
    return _IS_APPROXIMATE[activation]
