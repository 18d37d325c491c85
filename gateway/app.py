"""The ASGI application."""

from __future__ import annotations

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response

from backends.errors import RequestError
from gateway.middleware import CallMiddleware
from gateway.responses import error_response
from gateway.routes import native, ocr, openai, status, tokenize, web
from gateway.service import Service


def create_app(service: Service) -> Starlette:
    app = Starlette(
        routes=[
            route
            for module in (openai, native, tokenize, ocr, status, web)
            for route in module.ROUTES
        ],
        middleware=[Middleware(CallMiddleware, service)],
        exception_handlers={HTTPException: _routing_error},
    )
    app.state.service = service
    return app


async def _routing_error(request: Request, failure: Exception) -> Response:
    assert isinstance(failure, HTTPException)
    error = RequestError(f"{failure.detail}: {request.method} {request.scope['path'][:200]}")
    error.status = failure.status_code
    return error_response(error, failure.headers)
