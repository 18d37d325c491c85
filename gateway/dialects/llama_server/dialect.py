"""The routes of llama-server. They take keys and give errors as OpenAI's API does."""

from __future__ import annotations

from dataclasses import replace

from gateway.dialects.dialect import Endpoint
from gateway.dialects.llama_server import routes
from gateway.dialects.llama_server.completion import (
    InfillBody,
    NativeCompletionBody,
    parse_completion,
    parse_infill,
)
from gateway.dialects.llama_server.embedding import NativeEmbeddingBody, parse_embedding
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.http.described import DescribedRoute, Operation
from gateway.http.framing import ServerSentEvents

_TAG = "llama-server"
_RESULT = "`content`, `stop_type` and `timings`; a list of these for several prompts or choices."
_COMPLETION = Operation(
    _TAG,
    _RESULT,
    body=NativeCompletionBody,
    example={"prompt": "A tide mill is", "n_predict": 16},
    summary="Continue text or token ids, as llama-server does.",
)
_INFILL = Operation(
    _TAG,
    _RESULT,
    body=InfillBody,
    example={"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 16},
    summary="Fill the gap between two texts.",
)
_EMBEDDING = Operation(
    "Retrieval",
    "A list with each text's `index`, and its `embedding` within a list.",
    body=NativeEmbeddingBody,
    example={"content": "A tide mill"},
    summary="Embed texts, as llama-server does.",
)
_APPLY_TEMPLATE = Operation(
    _TAG,
    "`prompt`.",
    body=routes.ApplyTemplateBody,
    example={"messages": [{"role": "user", "content": "What is a tide mill?"}]},
)
_COMPLETING = Endpoint("/completion", "native_completion", _COMPLETION, parse_completion)
_EMBED = Endpoint("/embedding", "native_embedding", _EMBEDDING, parse_embedding, can_stream=False)

DIALECT = replace(
    OPENAI,
    endpoints=[
        _COMPLETING,
        _COMPLETING.also_at("/completions"),
        Endpoint(
            "/infill", "infill", _INFILL, parse_infill, field_names={"suffix": "input_suffix"}
        ),
        _EMBED,
        _EMBED.also_at("/embeddings"),
    ],
    routes=[
        DescribedRoute("/props", routes.properties, Operation(_TAG, parameters=("model",))),
        DescribedRoute("/apply-template", routes.apply_template, _APPLY_TEMPLATE),
    ],
    # Its last event has `stop`, and no [DONE] follows.
    framing=ServerSentEvents(),
)
