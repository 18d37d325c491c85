"""The head of a model that reranks."""

from __future__ import annotations

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.matrix import Matrix
from backends.models.ops import Op
from backends.models.retrieval import Retrieval
from backends.weights.tensors import from_floats


def score(pooled: Op, head: Matrix, outputs: tuple[int, ...], retrieval: Retrieval) -> Op:
    """Return a reranker's score: the head's first output, less the second if there are two."""
    if not all(isinstance(output, int) and 0 <= output < head.outputs for output in outputs):
        raise StartupError(f"the tokens {outputs} that give a score are outside the vocabulary")
    chosen = np.array(outputs)
    signs = np.array([[1, -1][: len(outputs)]], np.float32)
    weight = from_floats(signs @ head.stack[0].rows(chosen).floats())
    bias = from_floats(signs @ head.bias.floats()[chosen]) if head.bias else None
    logit = ops.Linear(pooled, Matrix(f"{head.name}[score]", (weight,), bias))
    return ops.Sigmoid(logit) if retrieval.applies_sigmoid else logit
