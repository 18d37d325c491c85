"""Serves the page's files under a policy that lets it run and reach nothing else."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path, PurePath

from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, innerHTML and its kin throw.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    # Revalidated on each visit, so that an upgrade never mixes old and new modules.
    "cache-control": "no-cache",
}


_SWAGGER_UI_FILES = ("swagger-ui-bundle.js", "swagger-ui.css")


async def page_file(name: str, scope: Scope) -> Response:
    """Serve one of the page's own files, or one of Swagger UI's."""
    return await _Files(directory=_folder_of(name)).get_response(name, scope)


def _folder_of(name: str) -> Path:
    if name in _SWAGGER_UI_FILES:
        package = metadata.distribution("flask-swagger-ui")
        return Path(str(package.locate_file("flask_swagger_ui/dist")))
    return Path(__file__).with_name("static")


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_HEADERS)
        if PurePath(path).suffix == ".js":
            # Some systems' MIME tables call it plain text, which browsers refuse to run.
            response.headers["content-type"] = "text/javascript; charset=utf-8"
        return response
