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

from backends.contract.errors import RequestError
from gateway.dialects.dialect import Dialect, Dialects
from gateway.http.responses import as_request_error
from gateway.serving.call import Call
from gateway.serving.service import Service

log = logging.getLogger("tidemill.request")

CLIENT_LEFT = 499
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = ("/health", "/health/live", "/metrics")


def route_path(scope: Scope) -> str:
    """Without the prefix that the application is mounted under."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path or "/"


class CallMiddleware:
    def __init__(self, app: ASGIApp, service: Service, dialects: Dialects) -> None:
        self._app, self._service, self._dialects = app, service, dialects

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        call = Call(given if _SAFE_ID.fullmatch(given) else uuid.uuid4().hex, self._service.seal)
        scope["state"] = {**scope.get("state", {}), "call": call}
        status, complete = None, False

        async def tagged_send(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_headers(call)]
            else:
                complete = not message.get("more_body")
            await send(message)

        try:
            with self._service.tracking(call):
                await self._app(scope, receive, tagged_send)
        except ClientDisconnect:
            pass
        except Exception as failure:
            response = _failed(
                call, self._dialects.at(route_path(scope)), as_request_error(failure)
            )
            if status is None:
                await response(scope, receive, tagged_send)
        finally:
            self._record(scope, call, status if complete and status else CLIENT_LEFT)

    def _record(self, scope: Scope, call: Call, status: int) -> None:
        # The route's pattern, because the path itself is the client's text.
        route = scope["route"].path if "route" in scope else "other"
        self._service.metrics.responses.labels(route, status).inc()
        if not self._service.config.server.enable_log_requests or scope["path"] in _POLLED:
            return
        totals = call.totals()
        fields = {
            "request_id": call.request_id,
            "method": scope["method"],
            "route": route,
            "path": quote(scope["path"][:200]) if status == 404 and route == "other" else None,
            "status": status,
            "seconds": round(time.perf_counter() - call.started, 3),
            "key": call.account.name if call.account else None,
            "model": call.model,
            "backend": call.backend_name,
            "prompt_tokens": totals.prompt_tokens if call.usages else None,
            "completion_tokens": totals.completion_tokens if call.usages else None,
            "error": call.failure,
        }
        log.info("request", extra={"fields": {k: v for k, v in fields.items() if v is not None}})


def _failed(call: Call, dialect: Dialect, error: RequestError) -> Response:
    """Apart, because a frame that keeps the error it caught ties the request into a cycle."""
    call.failure = error.code or error.kind
    error.param = call.field_names.get(error.param or "", error.param)
    return dialect.error_response(error)


def _ignored_header(call: Call) -> str:
    """List the ignored fields under their API's names. Proxies refuse headers of over 4 KiB."""
    names = []
    for name in call.ignored.names:
        quoted = quote(call.field_names.get(name, name), safe=":$", errors="replace")
        names.append(quoted[: call.ignored.LONGEST_NAME] or '""')
    if call.ignored.is_truncated:
        names.append("...")
    return ", ".join(dict.fromkeys(names))


def _headers(call: Call) -> list[tuple[bytes, bytes]]:
    named = {
        b"x-request-id": call.request_id,
        b"x-tidemill-backend": call.backend_name,
        b"x-tidemill-identity": call.backend.info().exact_identity if call.backend else None,
        b"x-tidemill-ignored": _ignored_header(call),
    }
    return [(name, value.encode()) for name, value in named.items() if value]
