"""The web page and the API description."""

from __future__ import annotations

import anyio
import yaml
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.dialects.dialect import Dialects
from gateway.http.responses import large_json
from gateway.server.openapi.document import describe
from gateway.server.web.files import PageFiles


async def chat_page(request: Request) -> Response:
    return await PageFiles().get_response("index.html", request.scope)


async def docs_page(request: Request) -> Response:
    return await PageFiles().get_response("docs.html", request.scope)


async def static_file(request: Request) -> Response:
    return await PageFiles().get_response(request.path_params["name"], request.scope)


async def openapi_json(request: Request) -> Response:
    return await large_json(lambda: describe(request.app.routes, Dialects.of(request)))


async def openapi_yaml(request: Request) -> Response:
    def render() -> str:
        return yaml.safe_dump(describe(request.app.routes, Dialects.of(request)), sort_keys=False)

    return Response(await anyio.to_thread.run_sync(render), media_type="application/yaml")


ROUTES = [
    Route("/", chat_page, include_in_schema=False),
    Route("/docs", docs_page, include_in_schema=False),
    Route("/static/{name}", static_file, include_in_schema=False),
    Route("/openapi.json", openapi_json, include_in_schema=False),
    Route("/openapi.yaml", openapi_yaml, include_in_schema=False),
]
