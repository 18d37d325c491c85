"""Tells programs on this machine from foreign web pages, and gives them CORS."""

from __future__ import annotations

import fnmatch
import ipaddress
import re
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

# Of desktop apps and editors. A browser gives a page from a file the origin "null".
_APP_SCHEMES = ("app", "capacitor", "file", "tauri", "vscode-file", "vscode-webview", "wails")
# A container's names for its host. Nobody can register a name under .internal.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_METHODS = ("GET", "POST", "DELETE")
_EXPOSED = (
    "x-request-id",
    "x-tidemill-backend",
    "x-tidemill-ignored",
    "retry-after",
    "x-should-retry",
)


def host_of(authority: str) -> str:
    """Return the host without its port, or "" if there is none."""
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def is_local_host(host: str) -> bool:
    """Return whether this is a name that no foreign site can point at this machine."""
    return is_loopback(host) or host in _CONTAINER_HOSTS


def is_local_origin(origin: str) -> bool:
    """Return whether this is an origin that no foreign web page can have."""
    scheme, separator, authority = origin.lower().partition("://")
    if scheme in ("http", "https"):
        return is_loopback(host_of(authority))
    return bool(separator) and scheme in _APP_SCHEMES


def origin_pattern(allowed: Collection[str]) -> re.Pattern[str]:
    """Return what matches these origins in full. As in Ollama, each may be a list, with stars."""
    origins = [origin.strip() for listed in allowed for origin in listed.split(",")]
    # An IPv6 address has brackets, and only the star is special.
    patterns = [origin.replace("[", "[[]") for origin in origins]
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)", re.IGNORECASE)


class CorsMiddleware(CORSMiddleware):
    """CORS for the configured origins, and for local ones while `trusts_local` says so."""

    def __init__(
        self, app: ASGIApp, origins: Collection[str], trusts_local: Callable[[], bool]
    ) -> None:
        super().__init__(app, origins, _METHODS, ["*"], expose_headers=_EXPOSED)
        self._allowed = origin_pattern(origins)
        self._trusts_local = trusts_local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin and self.is_allowed_origin(origin):
            await super().__call__(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def is_allowed_origin(self, origin: str) -> bool:
        if self._allowed.fullmatch(origin):
            return True
        return self._trusts_local() and is_local_origin(origin)
