"""POST /embedding"""

from __future__ import annotations

from typing import Any

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import Pooling
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.vectors import VectorsEncoder, as_numbers, pooling_request
from gateway.http.fields import WireModel, agreed
from gateway.serving.job import Job

_EUCLIDEAN = 2


class NativeEmbeddingBody(WireModel):
    refused_unless = {
        "embd_normalize": (_EUCLIDEAN,),
        "encoding_format": ("float",),
        "image_data": ([],),
    }
    text_limit = "input_bytes"

    model: str | None = None
    content: str | list[str] | None = Field(None, description="The same as `input`.")
    input: str | list[str] | None = None


def parse_embedding(body: NativeEmbeddingBody, context: ParseContext) -> ParsedRequest:
    given = agreed(content=body.content, input=body.input)
    if given is None:
        raise RequestError("content is required", param="content")
    texts = [given] if isinstance(given, str) else given
    request = pooling_request(texts, Pooling(normalise=True), context.limits, "content")
    return ParsedRequest(Job(body.model, [request]), NativeEmbeddingEncoder(context.progress))


class NativeEmbeddingEncoder(VectorsEncoder):
    def whole(self, choices: list[Delta]) -> Any:
        # The inner list has room for a vector for each token, and a pooled text has one.
        return [
            {"index": choice.index, "embedding": [as_numbers(choice.vector)]} for choice in choices
        ]
