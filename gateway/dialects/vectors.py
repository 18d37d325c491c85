"""What the routes for embeddings and scores share, in any API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest, Pooling, Prompt
from backends.contract.vectors import FLOATS
from gateway.config.schema import Limits
from gateway.dialects.reply import Json, Reply
from gateway.http.documents import byte_length
from gateway.http.fields import check_at_most


def pooling_request(
    inputs: Sequence[Prompt], pooling: Pooling, limits: Limits, param: str
) -> GenerationRequest:
    if not inputs:
        raise RequestError(f"{param} must not be empty", param=param)
    check_at_most(len(inputs), limits.inputs, "inputs", param, "inputs")
    # Each text is tokenized in one piece, which takes many times its size.
    for text in (*inputs, pooling.query, pooling.instruction):
        if isinstance(text, str):
            check_at_most(
                byte_length(text), limits.text_bytes, "bytes in one text", param, "text_bytes"
            )
    return GenerationRequest(inputs, pooling=pooling)


def as_numbers(vector: bytes) -> Any:
    """Each with the fewest digits that give the same float32 back."""
    values = np.frombuffer(vector, FLOATS)
    return orjson.Fragment(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY))


class VectorsReply(Reply):
    def events(self, delta: Delta) -> tuple[()]:
        """It is never streamed."""
        return ()

    def remarks(self, choices: list[Delta]) -> Json:
        """Which inputs were cut, and what the bits depend on."""
        cut = [each.index for each in choices if each.finish_reason == "length"]
        return ({"truncated": cut} if cut else {}) | self.call.provenance()

    def usage(self) -> Json:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self.call.totals().prompt_tokens)
