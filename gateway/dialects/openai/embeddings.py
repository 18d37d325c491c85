"""POST /v1/embeddings"""

from __future__ import annotations

import base64
from typing import Literal

from pydantic import Field

from backends.contract.output import Delta
from backends.contract.request import Pooling, Prompt
from backends.contract.sampling import NO_LIMIT
from gateway.config.schema import Limits
from gateway.dialects.reply import Json
from gateway.dialects.vectors import VectorsReply, as_numbers, pooling_request
from gateway.http.fields import Integer, WireModel, agreed
from gateway.serving.call import Call


class EmbeddingsBody(WireModel):
    refused = {"messages": (), "stream": (False,), "add_special_tokens": (True,)}
    text_limit = "input_bytes"

    model: str | None = None
    input: str | list[str] | list[Integer] | list[list[Integer]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1)
    truncate: bool = False
    truncate_prompt_tokens: Integer = Field(0, ge=NO_LIMIT)
    input_type: str | None = None
    prompt_name: str | None = None
    user: str | None = None

    def prompts(self) -> list[Prompt]:
        if isinstance(given := self.input, str):
            return [given]
        ids = [each for each in given if isinstance(each, int)]
        return [ids] if ids else [each for each in given if not isinstance(each, int)]

    def pooling(self) -> Pooling:
        most = self.truncate_prompt_tokens
        return Pooling(
            input_type=agreed(input_type=self.input_type, prompt_name=self.prompt_name),
            dimensions=self.dimensions,
            truncate=self.truncate or bool(most),
            most_tokens=most if most > 0 else None,
        )


class EmbeddingsReply(VectorsReply):
    def __init__(self, call: Call, body: EmbeddingsBody, limits: Limits) -> None:
        request = pooling_request(body.prompts(), body.pooling(), limits, "input")
        super().__init__(call, [request], model=body.model, streams=False)
        self._write = _as_base64 if body.encoding_format == "base64" else as_numbers

    def whole(self, choices: list[Delta]) -> Json:
        data = [
            {"object": "embedding", "index": each.index, "embedding": self._write(each.vector)}
            for each in choices
        ]
        reply = {"object": "list", "data": data, "model": self.call.model, "usage": self.usage()}
        return reply | self.remarks(choices)


def _as_base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
