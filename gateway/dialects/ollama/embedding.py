"""POST /api/embed, and the older POST /api/embeddings."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from pydantic import Field

from backends.contract.output import Delta
from backends.contract.request import Pooling
from gateway.config.schema import Limits
from gateway.dialects.ollama.bodies import RunnerOptions
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.ollama.loading import kept_alive, seconds_of
from gateway.dialects.ollama.replies import nanoseconds
from gateway.dialects.reply import Json
from gateway.dialects.vectors import VectorsReply, as_numbers, pooling_request
from gateway.http.fields import Integer
from gateway.serving.call import Call
from gateway.serving.service import Service


class EmbeddingFields(GoBody):
    model: str | None = None
    keep_alive: float | str | None = None
    options: RunnerOptions = RunnerOptions()


class OllamaEmbedBody(EmbeddingFields):
    counted = {"input": ("inputs", "inputs")}
    text_limit = "input_bytes"

    input: str | list[str] = []
    truncate: bool = True
    dimensions: Integer = Field(0, ge=0)

    def wanted(self) -> tuple[list[str], Pooling]:
        texts = [self.input] * bool(self.input) if isinstance(self.input, str) else self.input
        size = self.dimensions or None
        return texts, Pooling(dimensions=size, normalise=True, truncate=self.truncate)


class OllamaEmbeddingBody(EmbeddingFields):
    prompt: str = ""

    def wanted(self) -> tuple[list[str], Pooling]:
        return [self.prompt] * bool(self.prompt), Pooling()


class OllamaEmbedReply(VectorsReply):
    def __init__(
        self, call: Call, body: OllamaEmbedBody | OllamaEmbeddingBody, limits: Limits
    ) -> None:
        texts, pooling = body.wanted()
        requests = [pooling_request(texts, pooling, limits, "input")] if texts else []
        super().__init__(call, requests, model=body.model, streams=False)
        self._keep_seconds = seconds_of(body.keep_alive)

    def generation(self, service: Service) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        return kept_alive(self, service, self._keep_seconds)

    def whole(self, choices: list[Delta]) -> Json:
        return {
            "model": self.call.model,
            "embeddings": [as_numbers(each.vector) for each in choices if each.vector],
            "total_duration": nanoseconds(time.perf_counter() - self.call.started),
            "prompt_eval_count": self.call.totals().prompt_tokens,
            **self.remarks(choices),
        }


class OllamaEmbeddingReply(OllamaEmbedReply):
    def whole(self, choices: list[Delta]) -> Json:
        return {"embedding": as_numbers(choices[0].vector), **self.remarks(choices)}
