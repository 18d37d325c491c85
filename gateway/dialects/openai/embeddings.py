"""POST /v1/embeddings"""

from __future__ import annotations

import base64
from typing import Literal

from pydantic import Field

from backends.contract.output import Delta
from backends.contract.request import Pooling, Prompt
from backends.contract.sampling import NO_LIMIT
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.vectors import VectorsEncoder, as_numbers, pooling_request
from gateway.http.documents import Json
from gateway.http.fields import Integer, WireModel, agreed, unsupported
from gateway.http.nearest import NEAREST
from gateway.serving.job import Job
from gateway.serving.progress import Progress

Inputs = str | list[str] | list[Integer] | list[list[Integer]]


def prompts_in(given: Inputs) -> list[Prompt]:
    """Return the texts or the lists of token ids, of which there may be one or a list."""
    if isinstance(given, str):
        return [given]
    ids = [token for token in given if isinstance(token, int)]
    if ids:
        return [ids]
    return [prompt for prompt in given if not isinstance(prompt, int)]


class EmbeddingsBody(WireModel):
    refused_unless = {
        "messages": (),
        "stream": (False,),
        "add_special_tokens": (True,),
        "use_activation": (True,),
        "embd_normalize": (),
    }
    text_limit = "input_bytes"

    model: str | None = None
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    truncate: bool = False
    truncate_prompt_tokens: Integer = Field(0, ge=NO_LIMIT)
    input_type: str | None = None
    prompt_name: str | None = None
    normalize: bool | None = None
    user: str | None = None

    def prompts(self) -> list[Prompt]:
        return prompts_in(self.input)

    def pooling(self) -> Pooling:
        if self.normalize is False:
            raise unsupported("normalize", f" as false; use {NEAREST['normalize']}")
        most = self.truncate_prompt_tokens
        return Pooling(
            input_type=agreed(input_type=self.input_type, prompt_name=self.prompt_name),
            needs_prompt=self.prompt_name is not None,
            normalise=bool(self.normalize),
            dimensions=self.dimensions,
            truncate=self.truncate or bool(most),
            most_tokens=most if most > 0 else None,
        )


def parse_embeddings(body: EmbeddingsBody, context: ParseContext) -> ParsedRequest:
    request = pooling_request(body.prompts(), body.pooling(), context.limits, "input")
    encoder = EmbeddingsEncoder(context.progress, as_base64=body.encoding_format == "base64")
    return ParsedRequest(Job(body.model, [request]), encoder)


class EmbeddingsEncoder(VectorsEncoder):
    def __init__(self, progress: Progress, *, as_base64: bool) -> None:
        super().__init__(progress)
        self._as_base64 = as_base64

    def whole(self, choices: list[Delta]) -> Json:
        return {
            "object": "list",
            "data": [self._embedding(choice) for choice in choices],
            "model": self.progress.model,
            "usage": self.usage(),
            **self.extra_fields(choices),
        }

    def _embedding(self, choice: Delta) -> Json:
        vector = choice.vector
        embedding = base64.b64encode(vector).decode() if self._as_base64 else as_numbers(vector)
        return {"object": "embedding", "index": choice.index, "embedding": embedding}
