"""The parts of a classic transformer, which BERT and vision towers are built from."""

from __future__ import annotations

from backends.contract.errors import UnsupportedModelError
from backends.models.ops import LayerNorm, Linear, Op
from backends.models.weights import Weights

_IS_APPROXIMATE = {"gelu": False, "gelu_new": True, "gelu_pytorch_tanh": True}


def dense(rows: Op, weights: Weights, name: str, outputs: int) -> Op:
    """Return a linear layer with a bias."""
    return Linear(rows, weights.matrix(name, outputs, rows.width, bias=True))


def layer_norm(rows: Op, weights: Weights, epsilon: float) -> Op:
    # The oldest checkpoints have TensorFlow's names.
    names = ("gamma", "beta") if weights.has("gamma") else ("weight", "bias")
    weight, bias = (weights.tensor(name, rows.width) for name in names)
    return LayerNorm(rows, weight, bias, epsilon)


def is_approximate_gelu(activation: str) -> bool:
    """Return whether a config's activation is the GELU with tanh. Refuse any that is no GELU."""
    if activation not in _IS_APPROXIMATE:
        known = ", ".join(_IS_APPROXIMATE)
        raise UnsupportedModelError(f"the activation {activation!r} is not one of {known}")
    return _IS_APPROXIMATE[activation]
