"""Turns the logits of a classifier's head into probabilities and labels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.models.retrieval import Retrieval
from backends.runtime.probabilities import sigmoid, softmax


class Classifier:
    """A model's head, as its transformers config describes it."""

    def __init__(self, config: Any, retrieval: Retrieval) -> None:
        self._is_reranker = retrieval.task == "rerank"
        self._problem_type = getattr(config, "problem_type", None)
        count = 1 if self._is_reranker else config.num_labels
        self.labels = [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(count)]

    def outputs(self, values: NDArray[np.float32], *, uses_activation: bool) -> NDArray[Any]:
        """Return a value for each label, from the graph's result for a text or for its tokens."""
        logits = values[..., -len(self.labels) :]
        if not uses_activation or self._problem_type == "regression":
            return logits
        if self._is_reranker:
            return values[:1]
        if len(self.labels) == 1 or self._problem_type == "multi_label_classification":
            return sigmoid(logits)
        return softmax(logits)

    def best_labels(self, values: NDArray[np.float32]) -> list[str]:
        """Return the label with the largest logit in each row. Of equal ones, the first wins."""
        logits = np.atleast_2d(values)[:, -len(self.labels) :]
        return [self.labels[index] for index in logits.argmax(axis=1)]
