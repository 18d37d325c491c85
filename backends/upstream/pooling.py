"""Asks an upstream server for embeddings or scores."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from backends.contract.errors import BadGatewayError, RequestError
from backends.contract.json_text import parse_json_text
from backends.contract.output import Delta, Usage
from backends.contract.request import GenerationRequest, Pooling
from backends.contract.vectors import FLOATS, length_of, packed
from backends.upstream.fields import checked, field

# So that a reply stays below the limit on its size.
_INPUTS_AT_ONCE = 128


def batches(request: GenerationRequest) -> Iterator[tuple[int, GenerationRequest]]:
    """Each with the index of its first prompt."""
    for first in range(0, len(request.prompts), _INPUTS_AT_ONCE):
        yield first, replace(request, prompts=request.prompts[first : first + _INPUTS_AT_ONCE])


def pooling_request(
    request: GenerationRequest, pooling: Pooling, extensions: Collection[str] | None
) -> tuple[str, dict[str, Any]]:
    """The path and the body. A server that is not asked to cut may refuse instead."""
    naming = "prompt_name" if pooling.needs_prompt else "input_type"
    more: dict[str, Any] = {naming: pooling.input_type, "instruction": pooling.instruction}
    if pooling.query is None:
        path, body = "embeddings", {"input": request.prompts, "dimensions": pooling.dimensions}
        more["truncate_prompt_tokens"] = pooling.most_tokens
    else:
        path, body = "rerank", {"query": pooling.query, "documents": request.prompts}
        more["max_tokens_per_doc"] = pooling.most_tokens
    more = {name: value for name, value in more.items() if value is not None}
    if extensions is None or "truncate" in extensions:
        more["truncate"] = pooling.truncate
    elif unknown := more.keys() - set(extensions):
        message = f"the upstream server is not known to honour {min(unknown)}"
        raise RequestError(message, param=min(unknown), code="unsupported_parameter")
    return path, {name: value for name, value in body.items() if value is not None} | more


def read_vectors(
    body: bytes, request: GenerationRequest, pooling: Pooling, first: int
) -> list[Delta]:
    try:
        reply = parse_json_text(body)
        listed = field(reply, "data" if pooling.query is None else "results", list)
        vectors = {field(each, "index", int): _vector(each, pooling) for each in listed}
        cut = {checked(each, int) for each in field(reply, "truncated", list)}
        usage = field(reply, "usage", dict)
        tokens = field(usage, "prompt_tokens", int) or field(usage, "total_tokens", int)
    except ValueError as error:
        raise BadGatewayError("the upstream server sent a malformed reply") from error
    if sorted(vectors) != list(range(len(request.prompts))):
        raise BadGatewayError(
            f"the upstream server answered {len(vectors)} of {request.choices} inputs"
        )
    request.sender.allowance.hold_values(sum(map(len, vectors.values())) // FLOATS.itemsize)
    return [
        Delta(
            first + index,
            finish_reason="length" if index in cut else "stop",
            usage=Usage(0 if index else tokens),
            vector=vector,
        )
        for index, vector in sorted(vectors.items())
    ]


def _vector(entry: Any, pooling: Pooling) -> bytes:
    is_score = pooling.query is not None
    given = [entry.get("relevance_score")] if is_score else field(entry, "embedding", list)
    with np.errstate(over="ignore"):
        values = np.array([checked(each, float) for each in given], FLOATS)
    if not (len(values) and np.isfinite(values).all()):
        raise ValueError("no finite values")
    if pooling.dimensions not in (None, len(values)):
        raise BadGatewayError("the upstream server ignored dimensions")
    # Normalising twice would move the last bits.
    return packed(values, normalise=pooling.normalise and abs(length_of(values) - 1) > 1e-4)
