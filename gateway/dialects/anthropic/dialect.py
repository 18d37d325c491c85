"""The routes of Anthropic's API, and how it frames keys, errors and streams."""

from __future__ import annotations

from backends.contract.errors import ContextLengthError, RequestError
from gateway.dialects.anthropic.body import CountBody, MessagesBody, parse_messages
from gateway.dialects.anthropic.routes import count_tokens
from gateway.dialects.conversation import THINKING_SWITCH
from gateway.dialects.dialect import Credential, Dialect, Endpoint, ErrorShape
from gateway.dialects.openai.dialect import DIALECT as OPENAI
from gateway.http.described import DescribedRoute, Operation
from gateway.http.documents import Json
from gateway.http.framing import NamedEvents

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _render(error: RequestError) -> Json:
    message = str(error)
    # Agents shorten their history on these words, and read the two numbers.
    if isinstance(error, ContextLengthError) and error.tokens:
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    elif error.code == "context_length_exceeded":
        message = f"prompt is too long. {message}"
    other = "invalid_request_error" if error.status < 500 else "api_error"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, other), "message": message},
    }


_ERROR_SCHEMA = {
    "type": "object",
    "properties": {
        "type": {"const": "error"},
        "error": {"type": "object", "description": "`type` and `message`."},
    },
    "required": ["type", "error"],
}
_QUESTION = {"messages": [{"role": "user", "content": "What is a tide mill?"}]}
_MESSAGES = Operation(
    "Anthropic",
    "Anthropic's message, or with `stream` its events.",
    body=MessagesBody,
    example=_QUESTION | {"max_tokens": 32},
    summary="Answer a conversation.",
)
_COUNT = Operation("Anthropic", "`input_tokens`.", body=CountBody, example=_QUESTION)
_FIELD_NAMES = {THINKING_SWITCH: "thinking", "reasoning_effort": "output_config.effort"}

DIALECT = Dialect(
    endpoints=[
        Endpoint("/v1/messages", "messages", _MESSAGES, parse_messages, field_names=_FIELD_NAMES)
    ],
    routes=[DescribedRoute("/v1/messages/count_tokens", count_tokens, _COUNT)],
    credential=Credential("anthropicKey", "x-api-key", otherwise=OPENAI.credential),
    errors=ErrorShape(_render, "AnthropicError", "An error, in Anthropic's shape.", _ERROR_SCHEMA),
    framing=NamedEvents(ping=b'event: ping\ndata: {"type": "ping"}\n\n'),
)
