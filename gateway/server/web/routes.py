"""The web page and the API description."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import orjson
import yaml
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.dialects.dialect import Dialects
from gateway.server.openapi.document import describe
from gateway.server.web.files import page_file
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service


async def chat_page(request: Request) -> Response:
    return await page_file("index.html", request.scope)


async def docs_page(request: Request) -> Response:
    return await page_file("docs.html", request.scope)


async def static_file(request: Request) -> Response:
    return await page_file(request.path_params["name"], request.scope)


async def openapi_json(request: Request) -> Response:
    return Response(await _document(request, orjson.dumps), media_type="application/json")


async def openapi_yaml(request: Request) -> Response:
    text = await _document(request, lambda document: yaml.safe_dump(document, sort_keys=False))
    return Response(text, media_type="application/yaml")


async def _document(request: Request, write: Callable[[Any], str | bytes]) -> str | bytes:
    routes = request.app.routes
    dialects = Dialects.of(request)
    state = RequestState.of(request.scope)
    return await Service.of(request).run_if_heavy(
        state, lambda: write(describe(routes, dialects)), is_heavy=True
    )


ROUTES = [
    Route("/", chat_page, include_in_schema=False),
    Route("/docs", docs_page, include_in_schema=False),
    Route("/static/{name}", static_file, include_in_schema=False),
    Route("/openapi.json", openapi_json, include_in_schema=False),
    Route("/openapi.yaml", openapi_yaml, include_in_schema=False),
]
