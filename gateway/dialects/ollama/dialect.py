"""The routes of Ollama's API, and how it frames errors and streams."""

from __future__ import annotations

from gateway.dialects.conversation import THINKING_SWITCH
from gateway.dialects.dialect import Dialect, Endpoint, ErrorShape
from gateway.dialects.ollama import embedding, routes
from gateway.dialects.ollama.bodies import (
    OllamaChatBody,
    OllamaGenerateBody,
    parse_chat,
    parse_generate,
)
from gateway.dialects.ollama.system_one import SystemOneBody, parse_system_one
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.http.described import JSON, DescribedRoute, Operation
from gateway.http.framing import JsonLines

_LINES = "A line for each piece, the last with `done`; or with `stream` false, one object."
_BRIEFLY = {"options": {"num_predict": 32}, "stream": False}
_CHAT = Operation(
    "Ollama",
    _LINES,
    body=OllamaChatBody,
    example={"messages": [{"role": "user", "content": "What is a tide mill?"}], **_BRIEFLY},
    summary="Answer a conversation.",
)
_GENERATE = Operation(
    "Ollama",
    _LINES,
    body=OllamaGenerateBody,
    example={"prompt": "What is a tide mill?", **_BRIEFLY},
    summary="Answer a prompt, or continue a raw one.",
)
_EMBED = Operation(
    "Retrieval",
    "`embeddings`, each of length one. `truncated` lists the inputs that were cut.",
    body=embedding.OllamaEmbedBody,
    example={"input": ["A tide mill", "A windmill"]},
    summary="Embed texts, as Ollama does.",
)
_EMBED_ONE = Operation(
    "Retrieval",
    "`embedding`.",
    body=embedding.OllamaEmbeddingBody,
    example={"prompt": "A tide mill"},
    summary="Embed one text, as Ollama once did.",
)
_SYSTEM_ONE = Operation(
    "Decisions",
    "`answers`, by the questions' names.",
    body=SystemOneBody,
    example={
        "state": "The mill has stood still since Monday.",
        "questions": {"broken": {"type": "noul", "instructions": "Is something out of order?"}},
    },
    summary="Give probabilities for typed questions about a state, as Ollama does.",
)
_LISTING = Operation("Ollama")
_SHOW = Operation("Ollama", body=routes.ShowBody)
_PULL = Operation(
    "Ollama",
    "A line of progress now and then, the last with the `status` success.",
    media_types=(JSON, JsonLines.media_type),
    body=routes.PullBody,
    example={"model": "qwen3.5:4b"},
)
_FIELD_NAMES = {THINKING_SWITCH: "think", "reasoning_effort": "think"}
_STORE_ROUTES = {
    "push": "POST",
    "create": "POST",
    "copy": "POST",
    "blobs/{digest}": "POST",
    "delete": "DELETE",
}
_ERROR_SCHEMA = {
    "type": "object",
    "properties": {"error": {"type": "string"}},
    "required": ["error"],
}

DIALECT = Dialect(
    endpoints=[
        Endpoint("/api/chat", "ollama_chat", _CHAT, parse_chat, field_names=_FIELD_NAMES),
        Endpoint(
            "/api/generate", "ollama_generate", _GENERATE, parse_generate, field_names=_FIELD_NAMES
        ),
        Endpoint("/api/embed", "embed", _EMBED, embedding.parse_embed, can_stream=False),
        Endpoint(
            "/api/embeddings",
            "embed_one",
            _EMBED_ONE,
            embedding.parse_embeddings,
            can_stream=False,
        ),
        Endpoint("/v1/systemone", "system_one", _SYSTEM_ONE, parse_system_one, can_stream=False),
    ],
    routes=[
        DescribedRoute("/api/tags", routes.tags, _LISTING),
        DescribedRoute("/api/ps", routes.running, _LISTING),
        DescribedRoute("/api/version", routes.version, _LISTING),
        DescribedRoute("/api/show", routes.show, _SHOW),
        DescribedRoute("/api/pull", routes.pull_model, _PULL),
        *(
            DescribedRoute(f"/api/{path}", routes.change_store, None, method=method)
            for path, method in _STORE_ROUTES.items()
        ),
    ],
    credential=OPENAI.credential,
    errors=ErrorShape(
        lambda error: {"error": str(error)}, "OllamaError", "An error, as Ollama's.", _ERROR_SCHEMA
    ),
    framing=JsonLines(),
)
