"""Errors whose message is meant for the person who caused them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_DOING = {
    "generate": "generate text",
    "embed": "make embeddings",
    "rerank": "rerank",
    "transcribe": "transcribe speech",
    "decide": "answer questions",
    "score": "score pairs of texts",
    "classify": "classify texts",
    "token_classify": "classify tokens",
    "pool": "embed or classify",
}


class StartupError(Exception):
    """A setting or a model is unusable. The message is one line that names the cause."""


class UnsupportedModelError(StartupError):
    """Our own runners cannot run this model, though transformers may."""


class RequestError(Exception):
    """A request that cannot be served. Each dialect gives the attributes a shape of its own."""

    status = 400
    kind = "invalid_request_error"
    retry_after = 1

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ContextLengthError(RequestError):
    """A request does not fit the model's context.

    `tokens` is what was asked for, where that is known and the prompt alone is too long.
    """

    def __init__(self, limit: int, detail: str, param: str, tokens: int | None = None) -> None:
        message = f"This model's maximum context length is {limit} tokens. However, {detail}."
        super().__init__(message, param=param, code=CONTEXT_LENGTH_EXCEEDED)
        self.limit = limit
        self.tokens = tokens


class WrongTaskError(RequestError):
    """The model is made for another task, such as embedding in place of generating."""

    def __init__(self, task: str, advice: str = "") -> None:
        message = f"this model cannot {_DOING[task]}"
        if advice:
            message += f"; {advice}"
        super().__init__(message, param="model", code="model_not_supported")
        self.task = task


class ForbiddenError(RequestError):
    status = 403


class ConflictError(RequestError):
    status = 409


class NotFoundError(RequestError):
    status = 404


class OverloadedError(RequestError):
    status = 429
    kind = "rate_limit_error"


class CancelledRequestError(RequestError):
    # No standard status fits, and clients retry most of the near ones.
    status = 499


class GenerationError(RequestError):
    status = 500
    kind = "server_error"


class BadGatewayError(RequestError):
    status = 502
    kind = "server_error"


class UnavailableError(RequestError):
    status = 503
    kind = "server_error"


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Make a refusal say which prompt of a batch is at fault."""
    try:
        yield
    except RequestError as error:
        if count > 1:
            error.args = (f"{error} (in the prompt at index {index} of {count})",)
        raise


def one_line(error: BaseException) -> str:
    """Return an error's message on one line, or its class's name if it has none."""
    return " ".join(str(error).split()) or type(error).__name__
