"""The ASGI application."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backends.contract.errors import RequestError
from backends.ocr.recogniser import Recogniser
from gateway.dialects.dialect import Dialects
from gateway.routes import batches, files, ocr, status, tokenizer, training
from gateway.routes import streams as stream_routes
from gateway.routes.generation import route_of
from gateway.server.access import AccessMiddleware, binds_loopback
from gateway.server.middleware import RequestMiddleware, route_path
from gateway.server.origins import CorsMiddleware
from gateway.server.web import routes as web
from gateway.serving.service import Service
from gateway.streams.registry import StreamRegistry


def create_app(
    service: Service, streams: StreamRegistry, recogniser: Recogniser, dialects: Dialects
) -> Starlette:
    options = service.config.server
    is_on_loopback = binds_loopback(options.host)

    def trusts_local() -> bool:
        # A reload can add the first key.
        return is_on_loopback and not service.keyring.clients

    middleware = [
        Middleware(CorsMiddleware, options.allowed_origins, trusts_local),
        Middleware(RequestMiddleware, service, dialects),
        Middleware(AccessMiddleware, service, dialects),
    ]
    routes: list[Route] = []
    for dialect in dialects.all:
        routes += [route_of(dialect, endpoint) for endpoint in dialect.endpoints]
        routes += dialect.routes
    for module in (stream_routes, tokenizer, ocr, files, batches, status, web):
        routes += module.ROUTES
    if options.lora_dir:
        routes += training.ROUTES
    app = Starlette(
        routes=routes, middleware=middleware, exception_handlers={HTTPException: _routing_error}
    )
    app.state.service = service
    app.state.streams = streams
    app.state.recogniser = recogniser
    app.state.dialects = dialects
    return app


async def _routing_error(request: Request, failure: Exception) -> Response:
    assert isinstance(failure, HTTPException)
    error = RequestError(f"{failure.detail}: {request.method} {request.scope['path'][:200]}")
    error.status = failure.status_code
    dialect = Dialects.of(request).at(route_path(request.scope))
    return dialect.error_response(error, failure.headers)
