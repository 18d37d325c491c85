"""Decides whether a request may enter, before any of its body is read."""

from __future__ import annotations

import contextlib
import socket

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from backends.contract.errors import ForbiddenError, RequestError, UnavailableError
from gateway.dialects.dialect import Dialects
from gateway.server.middleware import route_path
from gateway.server.origins import (
    host_of,
    is_local_host,
    is_local_origin,
    is_loopback,
    origin_pattern,
)
from gateway.serving.keys import Client
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service

_HEALTH = ("/health", "/v1/health", "/health/live")
_PAGES = ("/", "/docs")
_WHILE_DRAINING = ("/health", "/metrics", "/v1/streams/", "/v1/cancel/")


class UnauthorizedError(RequestError):
    status = 401


def binds_loopback(host: str) -> bool:
    """Return whether all addresses of a host are loopback addresses."""
    try:
        addresses = [address for *_, address in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    return all(is_loopback(str(address[0])) for address in addresses)


class AccessMiddleware:
    def __init__(self, app: ASGIApp, service: Service, dialects: Dialects) -> None:
        self._dialects = dialects
        self._app = app
        self._service = service
        self._options = service.config.server
        self._is_on_loopback = binds_loopback(self._options.host)
        self._origins = origin_pattern(self._options.allowed_origins)
        self._hosts = {host.lower() for host in self._options.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                self._check(scope, route_path(scope))
        except RequestError as error:
            RequestState.of(scope).failure = error.code
            dialect = self._dialects.at(route_path(scope))
            await dialect.error_response(error, {"connection": "close"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, scope: Scope, path: str) -> None:
        if path in _HEALTH:
            with contextlib.suppress(RequestError):
                self._check_access(scope, path)
            return
        self._check_access(scope, path)
        if self._service.draining and not path.startswith(_WHILE_DRAINING):
            raise UnavailableError("the server is shutting down", code="shutting_down")

    def _check_access(self, scope: Scope, path: str) -> None:
        headers = Headers(scope=scope)
        state = RequestState.of(scope)
        # Its key was checked when the batch was made, and is not stored.
        if state.is_batch_row:
            return
        clients = self._service.keyring.clients
        if not clients and self._is_on_loopback:
            self._check_site(headers)
        if clients and not self._is_open(path):
            state.client = self._find_client(headers, path)
            state.tenant = state.client.id if len(clients) > 1 else ""
        state.has_access = True

    def _is_open(self, path: str) -> bool:
        """Return whether a path needs no API key."""
        if path == "/metrics":
            return self._options.open_metrics
        return path in _PAGES or path.startswith("/static/")

    def _find_client(self, headers: Headers, path: str) -> Client:
        credential = self._dialects.at(path).credential
        for api_key in credential.keys_in(headers):
            if client := self._service.keyring.find(api_key):
                return client
        message = f"a valid API key is needed, as the header {credential}"
        raise UnauthorizedError(message, code="invalid_api_key")

    def _check_site(self, headers: Headers) -> None:
        """Refuse foreign web pages. Without keys, nothing else keeps them from loopback."""
        authority = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        host = host_of(authority)
        if not (is_local_host(host) or self._hosts & {host, "*"}):
            message = "the Host header is not loopback; set an API key or --allowed-hosts"
            raise ForbiddenError(message, code="host_not_allowed")
        if origin is None or is_local_origin(origin):
            return
        is_own = origin.lower().partition("://")[2] == authority
        if not (is_own or self._origins.fullmatch(origin)):
            message = "this Origin may not call the server; see --allowed-origins"
            raise ForbiddenError(message, code="origin_not_allowed")
