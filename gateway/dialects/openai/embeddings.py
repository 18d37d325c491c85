"""POST /v1/embeddings"""

from __future__ import annotations

import base64
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Literal

from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import Pooling, Prompt
from backends.contract.sampling import NO_LIMIT
from gateway.config.schema import Limits
from gateway.dialects.reply import Json
from gateway.dialects.vectors import VectorsReply, as_numbers, pooling_request
from gateway.http.fields import Integer, WireModel, agreed, unsupported
from gateway.http.nearest import NEAREST
from gateway.serving.call import Call
from gateway.serving.service import Service

_NO_TOKEN_IDS = (
    "input must be text: another tokenizer's ids would give meaningless vectors. LangChain's "
    "OpenAIEmbeddings sends tiktoken's, unless it has check_embedding_ctx_length=False. "
    "For the model's own ids, serve it with --embed-token-ids"
)


class EmbeddingsBody(WireModel):
    refused = {
        "messages": (),
        "stream": (False,),
        "add_special_tokens": (True,),
        "use_activation": (True,),
        "embd_normalize": (),
    }
    text_limit = "input_bytes"

    model: str | None = None
    input: str | list[str] | list[Integer] | list[list[Integer]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    truncate: bool = False
    truncate_prompt_tokens: Integer = Field(0, ge=NO_LIMIT)
    input_type: str | None = None
    prompt_name: str | None = None
    normalize: bool | None = None
    user: str | None = None

    def prompts(self) -> list[Prompt]:
        if isinstance(given := self.input, str):
            return [given]
        ids = [each for each in given if isinstance(each, int)]
        return [ids] if ids else [each for each in given if not isinstance(each, int)]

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


class EmbeddingsReply(VectorsReply):
    def __init__(self, call: Call, body: EmbeddingsBody, limits: Limits) -> None:
        request = pooling_request(body.prompts(), body.pooling(), limits, "input")
        super().__init__(call, [request], model=body.model, streams=False)
        self._write = _as_base64 if body.encoding_format == "base64" else as_numbers

    def generation(self, service: Service) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        if not isinstance(self.requests[0].prompts[0], str):
            slots = service.catalog.models[service.catalog.resolve(self.model, "embed")]
            if not all(slot.entry.serving.embed_token_ids for slot in slots):
                raise RequestError(_NO_TOKEN_IDS, param="input", code="unsupported_parameter")
        return super().generation(service)

    def whole(self, choices: list[Delta]) -> Json:
        data = [
            {"object": "embedding", "index": each.index, "embedding": self._write(each.vector)}
            for each in choices
        ]
        reply = {"object": "list", "data": data, "model": self.call.model, "usage": self.usage()}
        return reply | self.remarks(choices)


def _as_base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
