"""What the routes for embeddings, scores and probabilities share, in any API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest, Pooling, Prompt
from backends.contract.vectors import FLOATS
from gateway.config.schema import Limits
from gateway.dialects.encoder import Encoder
from gateway.http.documents import Json, byte_length
from gateway.http.fields import check_at_most


def pooling_request(
    inputs: Sequence[Prompt], pooling: Pooling, limits: Limits, param: str
) -> GenerationRequest:
    """Return the request to embed or score these inputs, after checking the limits."""
    if not inputs:
        raise RequestError(f"{param} must not be empty", param=param)
    check_at_most(len(inputs), limits.inputs, "inputs", param, "inputs")
    # Each text is tokenized in one piece, which takes many times its size.
    for text in (*inputs, *pooling.queries, pooling.query, pooling.instruction):
        if isinstance(text, str):
            check_at_most(
                byte_length(text), limits.text_bytes, "bytes in one text", param, "text_bytes"
            )
    return GenerationRequest(inputs, pooling=pooling)


def as_numbers(vector: bytes | NDArray[np.float32]) -> Any:
    """Return a vector as JSON numbers, each with the fewest digits that give its float32 back."""
    values = np.frombuffer(vector, FLOATS) if isinstance(vector, bytes) else vector
    return orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))


class VectorsEncoder(Encoder):
    """The base for replies with embeddings or scores, which are never streamed."""

    def events(self, delta: Delta) -> tuple[()]:
        return ()

    def extra_fields(self, choices: list[Delta]) -> Json:
        """Return our own fields: which inputs were cut, and what the bits depend on."""
        fields: Json = {}
        truncated = [choice.index for choice in choices if choice.finish_reason == "length"]
        if truncated:
            fields["truncated"] = truncated
        return fields | self.progress.provenance()

    def usage(self) -> Json:
        tokens = self.progress.totals().prompt_tokens
        return {"prompt_tokens": tokens, "total_tokens": tokens}
