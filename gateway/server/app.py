"""The ASGI application."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import RequestError
from gateway.http.responses import error_response
from gateway.routes import generation, ocr, sglang, status, streams, tokenizer
from gateway.server.access import AccessMiddleware
from gateway.server.middleware import CallMiddleware
from gateway.server.web import routes as web
from gateway.serving.service import Service

_EXPOSED = ["x-request-id", "x-tidemill-backend", "retry-after"]


def create_app(service: Service) -> Starlette:
    origins = service.config.server.allowed_origins
    middleware = [Middleware(CallMiddleware, service), Middleware(AccessMiddleware, service)]
    if origins:
        cors = Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], expose_headers=_EXPOSED)
        middleware.insert(0, cors)
    app = Starlette(
        routes=[
            route
            for module in (generation, streams, sglang, tokenizer, ocr, status, web)
            for route in module.ROUTES
        ],
        middleware=middleware,
        exception_handlers={HTTPException: _routing_error},
    )
    app.state.service = service
    return app


async def _routing_error(request: Request, failure: Exception) -> Response:
    assert isinstance(failure, HTTPException)
    error = RequestError(f"{failure.detail}: {request.method} {request.scope['path'][:200]}")
    error.status = failure.status_code
    return error_response(error, failure.headers)
