"""The end of a model that reranks."""

from __future__ import annotations

import numpy as np

from backends.contract.errors import StartupError
from backends.models import ops
from backends.models.matrix import Matrix
from backends.models.ops import Op
from backends.models.retrieval import Retrieval
from backends.weights.tensors import from_floats


def score(pooled: Op, head: Matrix, outputs: tuple[int, ...], retrieval: Retrieval) -> Op:
    """The first of the head's `outputs`, less the second if there is one."""
    if not all(isinstance(each, int) and 0 <= each < head.outputs for each in outputs):
        raise StartupError(f"the tokens {outputs} that give a score are outside the vocabulary")
    chosen, signs = np.array(outputs), np.array([[1, -1][: len(outputs)]], np.float32)
    weight = from_floats(signs @ head.stack[0].rows(chosen).floats())
    bias = head.bias and from_floats(signs @ head.bias.floats()[chosen])
    logit = ops.Linear(pooled, Matrix((weight,), bias))
    if not retrieval.squashes:
        return logit
    nothing, one = (
        from_floats(np.zeros(weight.shape, np.float32)),
        from_floats(np.ones(1, np.float32)),
    )
    return ops.Weigh(ops.Linear(pooled, Matrix((nothing,), one)), logit)
