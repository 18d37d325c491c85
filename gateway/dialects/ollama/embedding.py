"""POST /api/embed, and the older POST /api/embeddings."""

from __future__ import annotations

import time

from pydantic import Field

from backends.contract.output import Delta
from backends.contract.request import Pooling
from gateway.config.schema import Limits
from gateway.dialects.ollama.bodies import RunnerOptions
from gateway.dialects.ollama.encoders import nanoseconds
from gateway.dialects.ollama.keep_alive import keep_seconds
from gateway.dialects.ollama.letter_case import GoBody
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.vectors import VectorsEncoder, as_numbers, pooling_request
from gateway.http.documents import Json
from gateway.http.fields import Counted, Integer
from gateway.serving.job import Job


class EmbeddingFields(GoBody):
    model: str | None = None
    keep_alive: float | str | None = None
    options: RunnerOptions = RunnerOptions()

    def job(self, texts: list[str], pooling: Pooling, limits: Limits) -> Job:
        """Return the job for these texts. Without any, it only loads or unloads the model."""
        requests = [pooling_request(texts, pooling, limits, "input")] if texts else []
        return Job(self.model, requests, keep_seconds(self.keep_alive))


class OllamaEmbedBody(EmbeddingFields):
    counted = {"input": Counted(limit="inputs", noun="inputs")}
    text_limit = "input_bytes"

    input: str | list[str] = []
    truncate: bool = True
    dimensions: Integer = Field(0, ge=0)

    def texts(self) -> list[str]:
        if isinstance(self.input, list):
            return self.input
        return [self.input] if self.input else []


class OllamaEmbeddingBody(EmbeddingFields):
    prompt: str = ""


def parse_embed(body: OllamaEmbedBody, context: ParseContext) -> ParsedRequest:
    pooling = Pooling(dimensions=body.dimensions or None, normalise=True, truncate=body.truncate)
    job = body.job(body.texts(), pooling, context.limits)
    return ParsedRequest(job, EmbedEncoder(context.progress))


def parse_embeddings(body: OllamaEmbeddingBody, context: ParseContext) -> ParsedRequest:
    texts = [body.prompt] if body.prompt else []
    job = body.job(texts, Pooling(), context.limits)
    return ParsedRequest(job, OneEmbeddingEncoder(context.progress))


class EmbedEncoder(VectorsEncoder):
    def whole(self, choices: list[Delta]) -> Json:
        return {
            "model": self.progress.model,
            "embeddings": [as_numbers(choice.vector) for choice in choices if choice.vector],
            "total_duration": nanoseconds(time.perf_counter() - self.progress.started),
            "prompt_eval_count": self.progress.totals().prompt_tokens,
            **self.extra_fields(choices),
        }


class OneEmbeddingEncoder(VectorsEncoder):
    def whole(self, choices: list[Delta]) -> Json:
        return {"embedding": as_numbers(choices[0].vector), **self.extra_fields(choices)}
