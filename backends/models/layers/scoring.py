"""The head of a model that reranks or classifies."""

from __future__ import annotations

from typing import Any

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.layers.pooling import retrieval_of
from backends.models.matrix import Matrix
from backends.models.ops import Op
from backends.models.retrieval import Retrieval
from backends.models.weights import Weights
from backends.weights.quantising import Precision
from backends.weights.tensors import from_floats


def classify(config: Any, rows: Op, weights: Weights, name: str, *, bias: bool = True) -> Op:
    """Return the logits of the labels, or a reranker's `score`. `name` is the last layer's."""
    retrieval = retrieval_of(weights)
    if retrieval.task == "rerank":
        return score(rows, weights.matrix(name, 1, rows.width, bias=bias), (0,), retrieval)
    shape = config.num_labels, rows.width
    return ops.Linear(rows, weights.matrix(name, *shape, bias=bias, least=Precision.AS_STORED))


def score(pooled: Op, head: Matrix, outputs: tuple[int, ...], retrieval: Retrieval) -> Op:
    """Return a reranker's score in the first column, and its logit in the last.

    The logit is the head's first output, less the second if there are two.
    """
    if not all(isinstance(output, int) and 0 <= output < head.outputs for output in outputs):
        raise StartupError(f"the tokens {outputs} that give a score are outside the vocabulary")
    chosen = np.array(outputs)
    signs = np.array([[1, -1][: len(outputs)]], np.float32)
    weight = from_floats(signs @ head.stack[0].rows(chosen).floats())
    bias = from_floats(signs @ head.bias.floats()[chosen]) if head.bias else None
    logit = ops.Linear(pooled, Matrix(f"{head.name}[score]", (weight,), bias))
    return ops.Concat(ops.Sigmoid(logit), logit) if retrieval.applies_sigmoid else logit
