"""The seam for an API. Routes, access, streams and the OpenAPI document read only this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import RequestError
from gateway.dialects.parsing import History, ParseContext, ParsedRequest
from gateway.http.described import DescribedRoute, Operation
from gateway.http.fields import WireModel
from gateway.http.framing import Framing
from gateway.http.responses import JsonResponse
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

_RETRY_SOON = (429, 503)
_BODY_UNREAD = (408, 413, 415)


@dataclass(frozen=True)
class Credential:
    """Where a client puts its API key."""

    # Its name in the OpenAPI document.
    name: str
    header: str
    # The word before the key, if any.
    scheme: str | None = None
    # Another place that is accepted too.
    otherwise: Credential | None = None

    def keys_in(self, headers: Headers) -> Iterator[str]:
        """Yield the API keys that the headers offer."""
        value = headers.get(self.header)
        if value is not None and self.scheme is None:
            yield value
        elif value is not None and self.scheme is not None:
            scheme, _, api_key = value.partition(" ")
            if scheme.lower() == self.scheme.lower():
                yield api_key.strip()
        if self.otherwise:
            yield from self.otherwise.keys_in(headers)

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.header}:", self.scheme, "KEY"]))


@dataclass(frozen=True)
class ErrorShape:
    """How an API writes an error."""

    render: Callable[[RequestError], Any]
    # For the OpenAPI document.
    name: str
    description: str
    schema: Mapping[str, Any]


@dataclass(frozen=True)
class Endpoint:
    """A route that generates. One handler serves them all."""

    path: str
    name: str
    operation: Operation
    # It gets a validated instance of the operation's body.
    parse: Callable[[Any, ParseContext], ParsedRequest]
    can_stream: bool = True
    # Whether an event may repeat the request or earlier output, as a final snapshot does.
    repeats_output: bool = False
    # The API's own names for the fields that a backend refuses or reports.
    field_names: Mapping[str, str] = field(default_factory=dict)
    # For an API that keeps conversations on the server.
    history: Callable[[Service, RequestState], History] | None = None

    @property
    def body(self) -> type[WireModel]:
        assert self.operation.body is not None
        return self.operation.body

    @property
    def is_resumable(self) -> bool:
        """Whether its streams may have a session. A stored stream keeps its body as JSON."""
        return self.can_stream and not self.operation.is_form

    def also_at(self, path: str) -> Endpoint:
        """Return the same endpoint for another path, such as llama-server's without /v1."""
        return replace(self, path=path, name=f"{self.name}_at{path.replace('/', '_')}")


def parse_context(service: Service, state: RequestState) -> ParseContext:
    return ParseContext(
        service.limits, state.ignored, state.progress, service.seal, service.responses.is_on
    )


@dataclass(frozen=True)
class Dialect:
    """One API."""

    endpoints: Sequence[Endpoint]
    # Its other routes, such as a list of models.
    routes: Sequence[DescribedRoute]
    credential: Credential
    errors: ErrorShape
    framing: Framing
    # From an error and its event's number, where a stream's errors have a shape of their own.
    stream_error: Callable[[RequestError, int], Any] | None = None

    def error_response(
        self, error: RequestError, headers: Mapping[str, str] | None = None
    ) -> Response:
        response = JsonResponse(self.errors.render(error), error.status, headers)
        if error.status in _RETRY_SOON:
            response.headers["retry-after"] = str(error.retry_after)
        if error.status == 409:
            # OpenAI's and Anthropic's clients would ask twice more, and no conflict of ours passes.
            response.headers["x-should-retry"] = "false"
        if error.status == 401 and self.credential.scheme:
            response.headers["www-authenticate"] = self.credential.scheme
        if error.status == 415:
            response.headers["accept-encoding"] = "identity"
        if error.status in _BODY_UNREAD:
            response.headers["connection"] = "close"
        return response

    def error_event(self, error: RequestError, number: int = 0) -> bytes:
        """Return an error as an event, for a stream whose status line has gone out."""
        if self.stream_error:
            return self.framing.event(self.stream_error(error, number))
        return self.framing.event(self.errors.render(error))


class Dialects:
    """All served APIs. The first one also speaks for the routes that belong to none."""

    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self.all = dialects
        self.default = dialects[0]
        self.endpoints: dict[str, Endpoint] = {}
        self._by_endpoint: dict[str, Dialect] = {}
        for dialect in dialects:
            for endpoint in dialect.endpoints:
                self.endpoints[endpoint.path] = endpoint
                self._by_endpoint[endpoint.path] = dialect

    @staticmethod
    def of(request: Request) -> Dialects:
        dialects: Dialects = request.app.state.dialects
        return dialects

    def at(self, path: str) -> Dialect:
        """Return the dialect that a path belongs to."""
        if path in self._by_endpoint:
            return self._by_endpoint[path]
        for dialect in self.all:
            if any(route.path_regex.match(path) for route in dialect.routes):
                return dialect
        return self.default
