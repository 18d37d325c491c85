"""The seam for an API. Routes, access, streams and the OpenAPI document read only this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import RequestError
from gateway.config.schema import Limits
from gateway.dialects.reply import Reply
from gateway.http.described import DescribedRoute, Operation
from gateway.http.fields import WireModel
from gateway.http.framing import Framing
from gateway.http.responses import JsonResponse
from gateway.serving.call import Call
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
        if (value := headers.get(self.header)) is not None:
            scheme, _, key = value.partition(" ")
            if self.scheme is None or scheme.lower() == self.scheme.lower():
                yield key.strip() if self.scheme else value
        if self.otherwise:
            yield from self.otherwise.keys_in(headers)

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.header}:", self.scheme, "KEY"]))


@dataclass(frozen=True)
class ErrorShape:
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
    # From the call, the operation's body and the limits.
    reply: Callable[[Call, Any, Limits], Reply]
    can_stream: bool = True
    # The API's own names for the fields that a backend refuses or reports.
    field_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def body(self) -> type[WireModel]:
        assert self.operation.body is not None
        return self.operation.body

    async def read(self, document: dict[str, Any], call: Call, service: Service) -> Reply:
        call.field_names = self.field_names

        def work() -> Reply:
            body = service.parse(self.body, document, call)
            return self.reply(call, body, service.limits)

        return await service.work(call, work)


@dataclass(frozen=True)
class Dialect:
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
        if error.status == 401 and self.credential.scheme:
            response.headers["www-authenticate"] = self.credential.scheme
        if error.status == 415:
            response.headers["accept-encoding"] = "identity"
        if error.status in _BODY_UNREAD:
            response.headers["connection"] = "close"
        return response

    def error_event(self, error: RequestError, number: int = 0) -> bytes:
        """The status line has long gone out when a stream fails, so the error becomes an event."""
        if self.stream_error:
            return self.framing.event(self.stream_error(error, number))
        return self.framing.event(self.errors.render(error))


class Dialects:
    """The first one also speaks for the routes that belong to none."""

    def __init__(self, dialects: Sequence[Dialect]) -> None:
        self.all, self.default = dialects, dialects[0]
        self.endpoints = {each.path: each for dialect in dialects for each in dialect.endpoints}
        self._of_endpoint = {each.path: one for one in dialects for each in one.endpoints}
        self._of_route = [(each.path_regex, one) for one in dialects for each in one.routes]

    @staticmethod
    def of(request: Request) -> Dialects:
        dialects: Dialects = request.app.state.dialects
        return dialects

    def at(self, path: str) -> Dialect:
        matching = (dialect for pattern, dialect in self._of_route if pattern.match(path))
        return self._of_endpoint.get(path) or next(matching, self.default)
