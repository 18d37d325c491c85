"""Routes that carry what the OpenAPI document says about them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.http.fields import WireModel

JSON = "application/json"


@dataclass(frozen=True)
class Operation:
    """What the OpenAPI document says about one route."""

    tag: str = "Server"
    returns: str = "Success."
    media_types: tuple[str, ...] = (JSON,)
    body: type[WireModel] | None = None
    example: Mapping[str, Any] = field(default_factory=dict)
    # The name of the file field, where a multipart form may stand in for the JSON body.
    upload: str | None = None
    # Whether the body is a multipart form, and never JSON.
    is_form: bool = False
    # The names of headers and query parameters.
    parameters: tuple[str, ...] = ()
    # Replies other than 200 that are not in the shape of an error.
    other_replies: Mapping[str, str] = field(default_factory=dict)
    # By default, the handler's docstring.
    summary: str | None = None


class DescribedRoute(Route):
    """A route with its `Operation`. Without one, the OpenAPI document leaves the route out."""

    def __init__(
        self,
        path: str,
        handler: Callable[[Request], Awaitable[Response]],
        operation: Operation | None,
        *,
        method: str | None = None,
        name: str | None = None,
    ) -> None:
        self.operation = operation or Operation()
        if method is None:
            method = "POST" if self.operation.body else "GET"
        super().__init__(
            path, handler, methods=[method], name=name, include_in_schema=bool(operation)
        )
