"""What a route's own definition does not say: its body, its parameters and its replies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gateway.dialects.openai.chat import ChatBody
from gateway.dialects.openai.completions import CompletionBody
from gateway.dialects.sglang.generate import GenerateBody
from gateway.http.fields import WireModel
from gateway.routes.ocr_body import OcrBody
from gateway.routes.tokenizer_bodies import DetokenizeBody, TokenizeBody

JSON, EVENTS = "application/json", "text/event-stream"


@dataclass(frozen=True)
class Operation:
    tag: str = "Server"
    returns: str = "Success."
    media_types: tuple[str, ...] = (JSON,)
    body: type[WireModel] | None = None
    example: Mapping[str, Any] = field(default_factory=dict)
    # The name of the file field, where a multipart form may stand in for the JSON body.
    upload: str | None = None
    # Names from PARAMETERS, besides those in the path.
    parameters: tuple[str, ...] = ()
    # Replies other than 200 that are not in the shape of an error.
    other_replies: Mapping[str, str] = field(default_factory=dict)


_RESUMING = ("Last-Event-ID", "last_event_id")
_ASK = [{"role": "user", "content": "What is a tide mill?"}]
# A picture of the word TIDE.
_PICTURE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEgAAAAgAQAAAACZMQPdAAAASklEQVR42mP8zwAFTAy0YzWy2DL9ZWRgYPj/57/Nnz"
    "////9nYmBgYGBygKljROhIwG8eE5z1D1N2AaaO/w4MGPayMjAyMDBSxecAG/8X2fqM4x4AAAAASUVORK5CYII="
)

PARAMETERS = {
    "name": ("path", "A model's name."),
    "session_id": ("path", "The session id that the stream was started with."),
    "id": ("path", "A session id or a completion id."),
    "model": ("query", "A model's name."),
    "X-Session-Id": ("header", "Makes the stream resumable. Letters, digits, `_` and `-`."),
    "Last-Event-ID": ("header", "The `id` of the last event received; later events are sent."),
    "last_event_id": ("query", "The same as `Last-Event-ID`."),
}

OPERATIONS = {
    "/v1/chat/completions": Operation(
        "Generation",
        "OpenAI's chat completion with `timings`, or with `stream` its chunks and then `[DONE]`.",
        (JSON, EVENTS),
        ChatBody,
        {"messages": _ASK, "max_tokens": 32},
        parameters=("X-Session-Id", *_RESUMING),
    ),
    "/v1/completions": Operation(
        "Generation",
        "OpenAI's completion with `timings`, or with `stream` its chunks and then `[DONE]`.",
        (JSON, EVENTS),
        CompletionBody,
        {"prompt": "A tide mill is", "max_tokens": 16},
        parameters=("X-Session-Id", *_RESUMING),
    ),
    "/generate": Operation(
        "Generation",
        returns="`text`, `output_ids` and `meta_info`; a list of these for a batch.",
        media_types=(JSON, EVENTS),
        body=GenerateBody,
        example={"text": "A tide mill is", "sampling_params": {"max_new_tokens": 16}},
    ),
    "/v1/streams/{session_id}": Operation(
        "Generation",
        "The events that were missed, then the live ones.",
        (EVENTS,),
        parameters=_RESUMING,
    ),
    "/v1/cancel/{id}": Operation("Generation", returns="`cancelled` is false if it had ended."),
    "/v1/models": Operation("Models", "OpenAI's list of models."),
    "/v1/models/{name}": Operation("Models", "OpenAI's model, with `max_model_len` and `exact`."),
    "/tokenize": Operation(
        "Models",
        returns="`tokens`, `token_strs`, `count` and `max_model_len`.",
        body=TokenizeBody,
        example={"prompt": "A tide mill"},
    ),
    "/detokenize": Operation(
        "Models", returns="The text, as `prompt`.", body=DetokenizeBody, example={"tokens": [50]}
    ),
    "/tokenizer_info": Operation("Models", parameters=("model",)),
    "/v1/ocr": Operation(
        "Images",
        returns="The lines that were read.",
        body=OcrBody,
        example={"image_url": _PICTURE},
        upload="file",
    ),
    "/health": Operation(
        returns="Each model's status and context length.",
        other_replies={"503": "The same, while a model is loading or has failed."},
    ),
    "/health/live": Operation(),
    "/metrics": Operation(media_types=("text/plain",)),
    "/v1/runtime": Operation(),
}
