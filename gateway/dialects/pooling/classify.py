"""POST /classify and POST /pooling"""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import Any, Literal

import orjson
from pydantic import Field

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from backends.contract.request import Chat, Pooling, Prompt
from backends.contract.vectors import label_fields, values_of
from gateway.config.schema import Limits
from gateway.dialects.openai.embeddings import Inputs, prompts_in
from gateway.dialects.openai.messages import Message
from gateway.dialects.parsing import ParseContext, ParsedRequest
from gateway.dialects.pooling.fields import ListEncoder, PoolingFields
from gateway.dialects.vectors import as_numbers, pooling_request
from gateway.http.documents import Json
from gateway.http.fields import Counted, Integer, check_at_most, unsupported
from gateway.serving.job import Job
from gateway.serving.progress import Progress


class ClassifyBody(PoolingFields):
    refused_unless = {**PoolingFields.refused_unless, "tools": ([],)}
    counted = {"messages": Counted(limit="messages", noun="messages")}

    input: Inputs | None = None
    messages: list[Message] | None = Field(
        None, min_length=1, description="A conversation for a reward model, instead of `input`."
    )
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = None

    def job(self, pooling: Pooling, context: ParseContext) -> Job:
        request = pooling_request(self._prompts(context.limits), pooling, context.limits, "input")
        return Job(self.model, [replace(request, cache_salt=self.cache_salt)])

    def _prompts(self, limits: Limits) -> list[Prompt]:
        if (self.input is None) == (self.messages is None):
            raise RequestError("give either input or messages", param="input")
        # A text gets them, and a chat has those that its template writes.
        if self.add_special_tokens not in (None, self.messages is None):
            raise unsupported("add_special_tokens", " with that value; use token ids")
        if self.input is not None:
            return prompts_in(self.input)
        assert self.messages is not None
        chat = Chat(
            [message.to_message() for message in self.messages],
            self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message or bool(self.messages[-1].prefix),
        )
        # It is tokenized in one piece, as a text is.
        size = len(orjson.dumps([chat.messages, chat.template_kwargs]))
        check_at_most(size, limits.text_bytes, "bytes in messages", "messages", "text_bytes")
        return [chat]


class PoolingBody(ClassifyBody):
    refused_unless = {
        **ClassifyBody.refused_unless,
        "normalize": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    task: Literal["embed", "classify", "token_classify"] | None = Field(
        None, description="What to ask of the model. By default, what it is made for."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="Numbers, or little-endian float32 values in base64."
    )
    dimensions: Integer | None = Field(None, ge=1)


def parse_classify(body: ClassifyBody, context: ParseContext) -> ParsedRequest:
    job = body.job(body.pooling(task="classify"), context)
    return ParsedRequest(job, ClassifyEncoder(context.progress))


def parse_pooling(body: PoolingBody, context: ParseContext) -> ParsedRequest:
    task = None if body.task == "embed" else body.task or "pool"
    pooling = body.pooling(task=task, dimensions=body.dimensions)
    if body.task == "embed" and body.messages:
        raise unsupported("messages", " for embeddings; use input")
    if body.task == "embed" and not pooling.uses_activation:
        raise unsupported("use_activation", " as false for embeddings")
    encoder = PoolingEncoder(context.progress, as_base64=body.encoding_format == "base64")
    return ParsedRequest(body.job(pooling, context), encoder)


class ClassifyEncoder(ListEncoder):
    id_prefix = "classify-"

    def item(self, choice: Delta) -> Json:
        values = values_of(choice)
        return {"label": choice.label, "probs": as_numbers(values), "num_classes": len(values)}


class PoolingEncoder(ListEncoder):
    id_prefix = "pool-"

    def __init__(self, progress: Progress, *, as_base64: bool) -> None:
        super().__init__(progress)
        self._as_base64 = as_base64

    def item(self, choice: Delta) -> Json:
        if self._as_base64:
            data = base64.b64encode(choice.vector).decode()
        else:
            data = as_numbers(values_of(choice))
        return {"object": "pooling", "data": data, **label_fields(choice)}
