"""Asks an upstream vLLM or tidemill for labels, for scores of pairs, or for whatever it pools."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest, Pooling
from backends.contract.sampling import NO_LIMIT
from backends.contract.vectors import FLOATS
from backends.upstream.json_values import checked, field, optional
from backends.upstream.requests import salt_field, without_nulls

# Each task's path, from the base address that ends in /v1, and the key of its values in a reply.
_ROUTES = {
    "classify": ("../classify", "probs"),
    "score": ("score", "score"),
    "token_classify": ("../pooling", "data"),
    "pool": ("../pooling", "data"),
}


def classifying_request(
    request: GenerationRequest, pooling: Pooling, extensions: Collection[str] | None
) -> tuple[str, dict[str, Any]]:
    """Return the path and the body."""
    assert pooling.task is not None
    if extensions is not None:
        message = "the upstream server is not known to have vLLM's routes for classifiers"
        raise RequestError(message, param="model", code="model_not_supported")
    body: dict[str, Any] = {
        "use_activation": None if pooling.uses_activation else False,
        "truncate_prompt_tokens": (pooling.most_tokens or NO_LIMIT) if pooling.truncate else None,
        "dimensions": pooling.dimensions,
        "instruction": pooling.instruction,
        "task": pooling.task if pooling.task == "token_classify" else None,
        **salt_field(request, extensions),
    }
    first = request.prompts[0]
    if pooling.task == "score":
        body |= {"text_1": pooling.queries, "text_2": request.prompts}
    elif isinstance(first, Chat):
        body |= {
            "messages": first.messages,
            "add_generation_prompt": first.add_generation_prompt,
            "continue_final_message": first.continue_final_message,
            "chat_template_kwargs": first.template_kwargs or None,
        }
    else:
        body["input"] = request.prompts
    path, _ = _ROUTES[pooling.task]
    return path, without_nulls(body)


def read_item(entry: Any, pooling: Pooling) -> Delta:
    """Return a delta with the values and the labels of one input, or raise `ValueError`."""
    assert pooling.task is not None
    _, key = _ROUTES[pooling.task]
    given = [entry.get(key)] if pooling.task == "score" else field(entry, key, list)
    is_by_token = bool(given) and isinstance(given[0], list)
    rows = given if is_by_token else [given]
    with np.errstate(over="ignore"):
        values = np.array([_numbers(row) for row in rows], FLOATS)
    if not (values.size and np.isfinite(values).all()):
        raise ValueError("no finite values")
    delta = Delta(vector=values.tobytes(), label=optional(entry.get("label"), str))
    if is_by_token:
        # vLLM names neither.
        tokens = _texts(entry, "tokens") or [""] * len(rows)
        labels = _texts(entry, "labels") or [""] * len(rows)
        delta.labelled_tokens = [pair[:2] for pair in zip(tokens, labels, rows, strict=True)]
    return delta


def _numbers(row: Any) -> list[float]:
    return [checked(value, float) for value in checked(row, list)]


def _texts(entry: Any, key: str) -> list[str]:
    return [checked(text, str) for text in field(entry, key, list)]
