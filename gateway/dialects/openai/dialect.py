"""The routes of OpenAI's API, and how it frames keys, errors and streams."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gateway.dialects.dialect import Credential, Dialect, Endpoint
from gateway.dialects.openai.audio import AudioBody, parse_audio
from gateway.dialects.openai.chat import ChatBody, parse_chat
from gateway.dialects.openai.completions import CompletionBody, parse_completion
from gateway.dialects.openai.embeddings import EmbeddingsBody, parse_embeddings
from gateway.dialects.openai.errors import ERRORS
from gateway.dialects.openai.routes import get_model, list_models
from gateway.http.described import JSON, DescribedRoute, Operation
from gateway.http.framing import ServerSentEvents

_CHAT = Operation(
    "Generation",
    "OpenAI's chat completion with `timings`, or with `stream` its chunks and then `[DONE]`.",
    body=ChatBody,
    example={"messages": [{"role": "user", "content": "What is a tide mill?"}], "max_tokens": 32},
    summary="Answer a conversation.",
)
_COMPLETIONS = Operation(
    "Generation",
    "OpenAI's completion with `timings`, or with `stream` its chunks and then `[DONE]`.",
    body=CompletionBody,
    example={"prompt": "A tide mill is", "max_tokens": 16},
    summary="Continue or score text or token ids.",
)
_EMBEDDINGS = Operation(
    "Retrieval",
    "OpenAI's list of embeddings. `truncated` lists the inputs that were cut.",
    body=EmbeddingsBody,
    example={"input": ["A tide mill", "A windmill"]},
    summary="Embed texts or token ids.",
)
_TRANSCRIPTIONS = Operation(
    "Speech",
    "What is said, in the `response_format`, or with `stream` OpenAI's events.",
    media_types=(JSON, "text/plain", "text/vtt"),
    body=AudioBody,
    is_form=True,
    summary="Write down what is said in a recording.",
)
_TRANSLATIONS = replace(_TRANSCRIPTIONS, summary="Write down a recording in English.")
_MODELS = Operation("Models", "OpenAI's list of models.")
_MODEL = Operation("Models", "OpenAI's model, with `max_model_len` and `exact`.")
# Anthropic's clients list models at the same path, with their own header.
_ANTHROPICS_HEADER = Credential("anthropicKey", "x-api-key")
_BEARER_TOKEN = Credential("apiKey", "Authorization", "Bearer", otherwise=_ANTHROPICS_HEADER)
_CHATTING = Endpoint("/v1/chat/completions", "chat", _CHAT, parse_chat)

DIALECT = Dialect(
    endpoints=[
        _CHATTING,
        _CHATTING.also_at("/chat/completions"),
        Endpoint("/v1/completions", "completions", _COMPLETIONS, parse_completion),
        Endpoint("/v1/embeddings", "embeddings", _EMBEDDINGS, parse_embeddings, can_stream=False),
        Endpoint(
            "/v1/audio/transcriptions",
            "transcriptions",
            _TRANSCRIPTIONS,
            partial(parse_audio, translates=False),
        ),
        Endpoint(
            "/v1/audio/translations",
            "translations",
            _TRANSLATIONS,
            partial(parse_audio, translates=True),
        ),
    ],
    routes=[
        DescribedRoute("/v1/models", list_models, _MODELS),
        DescribedRoute("/models", list_models, _MODELS, name="list_models_at_models"),
        DescribedRoute("/v1/models/{name:path}", get_model, _MODEL),
    ],
    credential=_BEARER_TOKEN,
    errors=ERRORS,
    framing=ServerSentEvents(end=b"data: [DONE]\n\n"),
)
