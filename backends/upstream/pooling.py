"""Asks an upstream server for embeddings or scores."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from backends.contract.errors import BadGatewayError
from backends.contract.json_text import parse_json_text
from backends.contract.output import Delta, Usage
from backends.contract.request import GenerationRequest, Pooling
from backends.contract.vectors import FLOATS, length_of, packed
from backends.upstream.classifying import classifying_request, read_item
from backends.upstream.json_values import checked, field
from backends.upstream.receipts import receipt_in
from backends.upstream.requests import refuse_unknown, without_nulls

# So that a reply stays below the limit on its size.
_INPUTS_AT_ONCE = 128


def batches(request: GenerationRequest) -> Iterator[tuple[int, GenerationRequest]]:
    """Cut a request into smaller ones, and yield each with the index of its first prompt."""
    for first in range(0, len(request.prompts), _INPUTS_AT_ONCE):
        part = slice(first, first + _INPUTS_AT_ONCE)
        pooling = request.pooling
        if pooling and len(pooling.queries) > 1:
            pooling = replace(pooling, queries=pooling.queries[part])
        yield first, replace(request, prompts=request.prompts[part], pooling=pooling)


def pooling_request(
    request: GenerationRequest, pooling: Pooling, extensions: Collection[str] | None
) -> tuple[str, dict[str, Any]]:
    """Return the path and the body. A server that is not asked to cut may refuse instead."""
    if pooling.task:
        return classifying_request(request, pooling, extensions)
    prompt_field = "prompt_name" if pooling.needs_prompt else "input_type"
    extra: dict[str, Any] = {prompt_field: pooling.input_type, "instruction": pooling.instruction}
    body: dict[str, Any]
    if pooling.query is None:
        path = "embeddings"
        body = {"input": request.prompts, "dimensions": pooling.dimensions}
        extra["truncate_prompt_tokens"] = pooling.most_tokens
    else:
        path = "rerank"
        body = {"query": pooling.query, "documents": request.prompts}
        extra["max_tokens_per_doc"] = pooling.most_tokens
    extra = without_nulls(extra)
    if extensions is None or "truncate" in extensions:
        extra["truncate"] = pooling.truncate
    else:
        refuse_unknown(extra.keys() - set(extensions))
    return path, without_nulls(body) | extra


def read_vectors(
    body: bytes, request: GenerationRequest, pooling: Pooling, first: int
) -> list[Delta]:
    """Return a delta for each input of a batch, whose first prompt has the index `first`."""
    try:
        reply = parse_json_text(body)
        listed = field(reply, "data" if pooling.query is None else "results", list)
        items = {field(entry, "index", int): _item(entry, pooling) for entry in listed}
        cut = {checked(index, int) for index in field(reply, "truncated", list)}
        usage = field(reply, "usage", dict)
        tokens = field(usage, "prompt_tokens", int) or field(usage, "total_tokens", int)
    except ValueError as error:
        raise BadGatewayError("the upstream server sent a malformed reply") from error
    if sorted(items) != list(range(len(request.prompts))):
        raise BadGatewayError(
            f"the upstream server answered {len(items)} of {request.choices} inputs"
        )
    vector_bytes = sum(len(item.vector) for item in items.values())
    request.sender.allowance.hold_values(vector_bytes // FLOATS.itemsize)
    deltas = [
        replace(
            item,
            index=first + index,
            finish_reason="length" if index in cut else "stop",
            # Only the total is known, so the first input gets all of it.
            usage=Usage(tokens if index == 0 else 0),
        )
        for index, item in sorted(items.items())
    ]
    deltas[-1].receipt = receipt_in(reply)
    return deltas


def _item(entry: Any, pooling: Pooling) -> Delta:
    return read_item(entry, pooling) if pooling.task else Delta(vector=_vector(entry, pooling))


def _vector(entry: Any, pooling: Pooling) -> bytes:
    is_score = pooling.query is not None
    given = [entry.get("relevance_score")] if is_score else field(entry, "embedding", list)
    with np.errstate(over="ignore"):
        values = np.array([checked(value, float) for value in given], FLOATS)
    if not (len(values) and np.isfinite(values).all()):
        raise ValueError("no finite values")
    if pooling.dimensions not in (None, len(values)):
        raise BadGatewayError("the upstream server ignored dimensions")
    # Normalising twice would move the last bits.
    needs_normalising = pooling.normalise and abs(length_of(values) - 1) > 1e-4
    return packed(values, normalise=needs_normalising)
