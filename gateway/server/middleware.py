"""Gives each request an id, an error reply if it raises, a metric and a log line."""

from __future__ import annotations

import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.dialects.dialect import Dialect, Dialects
from gateway.http.responses import as_request_error
from gateway.serving.request_state import BATCH_ROW, RequestState
from gateway.serving.service import Service

log = logging.getLogger("tidemill.request")

CLIENT_LEFT = 499
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = ("/health", "/v1/health", "/health/live", "/metrics")


def route_path(scope: Scope) -> str:
    """Return the path without the prefix that the application is mounted under."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path or "/"


class RequestMiddleware:
    def __init__(self, app: ASGIApp, service: Service, dialects: Dialects) -> None:
        self._app = app
        self._service = service
        self._dialects = dialects

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = scope.get(BATCH_ROW) or _new_state(scope)
        state.attach_to(scope)
        status = None
        is_complete = False

        async def send_with_headers(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_headers(state)]
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            with self._service.tracking(state):
                await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as failure:
            response = _error_response(state, self._dialects.at(route_path(scope)), failure)
            if status is None:
                await response(scope, receive, send_with_headers)
        finally:
            self._record(scope, state, status if is_complete and status else CLIENT_LEFT)

    def _record(self, scope: Scope, state: RequestState, status: int) -> None:
        """Count a finished request, and log it."""
        # The route's pattern, because the path itself is the client's text.
        route = scope["route"].path if "route" in scope else "other"
        self._service.metrics.responses.labels(route, status).inc()
        if not self._service.config.server.enable_log_requests or scope["path"] in _POLLED:
            return
        progress = state.progress
        totals = progress.totals()
        is_unknown_path = status == 404 and route == "other"
        fields = {
            "request_id": state.request_id,
            "method": scope["method"],
            "route": route,
            "path": quote(scope["path"][:200]) if is_unknown_path else None,
            "status": status,
            "seconds": round(time.perf_counter() - progress.started, 3),
            "key": state.client.name if state.client else None,
            "model": progress.model,
            "backend": state.backend_name,
        }
        if progress.usages:
            fields["prompt_tokens"] = totals.prompt_tokens
            fields["completion_tokens"] = totals.completion_tokens
        fields["error"] = state.failure
        known = {name: value for name, value in fields.items() if value is not None}
        log.info("request", extra={"fields": known})


def _new_state(scope: Scope) -> RequestState:
    given_id = Headers(scope=scope).get("x-request-id", "")
    return RequestState(given_id if _SAFE_ID.fullmatch(given_id) else uuid.uuid4().hex)


def _error_response(state: RequestState, dialect: Dialect, failure: Exception) -> Response:
    # A function of its own, because a frame that keeps the error it caught makes a cycle.
    error = as_request_error(failure)
    state.note_failure(error)
    error.param = state.field_names.get(error.param or "", error.param)
    return dialect.error_response(error)


def _headers(state: RequestState) -> list[tuple[bytes, bytes]]:
    headers = {
        b"x-request-id": state.request_id,
        b"x-tidemill-backend": state.backend_name,
        b"x-tidemill-identity": state.progress.backend_info().exact_identity,
        b"x-tidemill-ignored": _ignored_header(state),
    }
    return [(name, value.encode()) for name, value in headers.items() if value]


def _ignored_header(state: RequestState) -> str:
    """List the ignored fields under their API's names. Proxies refuse headers of over 4 KiB."""
    names = []
    for name in state.ignored.names:
        quoted = quote(state.field_names.get(name, name), safe=":$", errors="replace")
        names.append(quoted[: state.ignored.LONGEST_NAME] or '""')
    if state.ignored.is_truncated:
        names.append("...")
    return ", ".join(dict.fromkeys(names))
