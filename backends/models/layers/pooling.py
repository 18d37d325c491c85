"""The end of a model that gives one vector for each text."""

from __future__ import annotations

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.ops import Linear, Op
from backends.models.retrieval import Dense, Retrieval
from backends.models.weights import Weights
from backends.weights.quantising import Precision


def retrieval_of(weights: Weights) -> Retrieval:
    """Return how a model that cannot generate embeds or reranks."""
    if weights.retrieval is None:
        raise StartupError("an encoder can only embed, rerank or classify")
    return weights.retrieval


def pool(rows: Op, weights: Weights) -> Op:
    """Return a row for each text, after any `Dense` modules. `weights` is the outermost scope."""
    retrieval = retrieval_of(weights)
    pooled: Op = ops.Select(rows, retrieval.pooling)
    for module in retrieval.dense:
        pooled = _dense(module, pooled, weights / module.name)
    return pooled


def _dense(module: Dense, rows: Op, weights: Weights) -> Op:
    def linear(name: str, *, bias: bool) -> Op:
        shape = module.outputs, rows.width
        return Linear(rows, weights.matrix(name, *shape, bias=bias, least=Precision.AS_STORED))

    result = _activated(linear("linear", bias=module.has_bias), module.activation)
    if not module.has_residual:
        return result
    return result + (rows if rows.width == module.outputs else linear("residual", bias=False))


def _activated(rows: Op, activation: str) -> Op:
    match activation:
        case "Identity":
            return rows
        case "Tanh":
            return ops.SoftCap(rows, 1.0)
        case "GELU":
            return ops.Gelu(rows)
        case "Sigmoid":
            return ops.Sigmoid(rows)
    raise StartupError(f"a Dense module's activation {activation} is not supported")
