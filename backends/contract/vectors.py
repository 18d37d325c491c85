"""Embeddings, scores and probabilities, as a delta holds them."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.output import Delta
from backends.contract.questions import Decision

FLOATS = np.dtype("<f4")


def length_of(values: NDArray[Any]) -> float:
    """Return a vector's length. The sum is exact, and so the same on every processor."""
    return math.sqrt(math.fsum(np.square(values, dtype=np.float64).tolist()))


def packed(values: NDArray[Any], *, normalise: bool) -> bytes:
    """Return a vector as little-endian float32 values."""
    divisor = 1.0
    if normalise:
        divisor = length_of(values) or 1.0
    return (values.astype(np.float64) / divisor).astype(FLOATS).tobytes()


def values_of(choice: Delta) -> NDArray[np.float32]:
    """Return a choice's vector, or a row for each of its labelled tokens."""
    values = np.frombuffer(choice.vector, FLOATS)
    return values.reshape(len(choice.labelled_tokens), -1) if choice.labelled_tokens else values


def label_fields(choice: Delta) -> dict[str, Any]:
    """Return the likeliest `label` of a text, or its `tokens` and their `labels`, if known."""
    if choice.label is not None:
        return {"label": choice.label}
    labels = [label for _, label in choice.labelled_tokens]
    if not any(labels):
        return {}
    return {"tokens": [token for token, _ in choice.labelled_tokens], "labels": labels}


def answers(decision: Decision, choices: Sequence[Delta]) -> list[dict[str, Any]]:
    """Return the answer to each question, from the choices in order."""
    pairs = zip(decision.questions, choices, strict=True)
    return [question.answer(values_of(choice).tolist()) for question, choice in pairs]


def ranking(choices: Sequence[Delta], top_n: int | None) -> list[dict[str, Any]]:
    """Return the documents' scores: the best first, and equal ones in their order."""
    scores = {choice.index: struct.unpack("<f", choice.vector)[0] for choice in choices}
    best = sorted(scores, key=lambda index: -scores[index])[:top_n]
    return [{"index": index, "relevance_score": scores[index]} for index in best]
