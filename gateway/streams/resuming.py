"""Connects an HTTP request to a resumable stream."""

from __future__ import annotations

import asyncio
import re
import secrets
from contextlib import aclosing
from functools import partial
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.contract.errors import NotFoundError, RequestError, UnavailableError
from gateway.dialects.dialect import Dialects
from gateway.dialects.reply import Reply
from gateway.http.framing import send_events
from gateway.http.responses import WhileConnected
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.streams.producer import Producer
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import Origin, Stream

RESUMING_PARAMETERS = ("Last-Event-ID", "last_event_id")
_SESSION_ID = re.compile(r"[A-Za-z0-9_-]{1,128}")


class ConflictError(RequestError):
    status = 409


def unknown_stream() -> NotFoundError:
    return NotFoundError("no such stream; it may have expired", code="stream_not_found")


def session_id_of(request: Request, field: str | None) -> str | None:
    given = {field, request.headers.get("x-session-id")} - {None}
    if len(given) > 1:
        raise RequestError("session_id and X-Session-Id disagree", param="session_id")
    if (name := next(iter(given), None)) is not None and not _SESSION_ID.fullmatch(name):
        message = "a session id is 1 to 128 letters, digits, underscores and hyphens"
        raise RequestError(message, param="session_id")
    return name


def _first_wanted(request: Request, name: str) -> int:
    last = request.headers.get("last-event-id") or request.query_params.get("last_event_id")
    if not last:
        return 0
    if not (match := re.fullmatch(rf"(?:{re.escape(name)}:)?([0-9]{{1,9}})", last)):
        raise RequestError(
            "Last-Event-ID must be this stream's SESSION:INDEX", param="last_event_id"
        )
    return int(match[1]) + 1


async def start_or_resume(
    request: Request, name: str, document: dict[str, Any], reply: Reply
) -> Response:
    registry, route = StreamRegistry.of(request), request.scope["route"].path
    fields = {key: value for key, value in document.items() if key != "session_id"}
    write = partial(orjson.dumps, fields, option=orjson.OPT_SORT_KEYS)
    body = await Service.of(request).work(reply.call, write)
    if (stream := registry.streams.get((reply.call.owner, name))) is None:
        if _first_wanted(request, name):
            raise unknown_stream()
        origin = Origin(route, body, secrets.randbits(62), reply.id, reply.created)
        stream = Stream(reply.call.owner, name, origin)
        registry.add(stream)
        Producer(request, stream, reply, again=False).start()
    elif (stream.origin.route, stream.origin.body) != (route, body):
        message = "this session id belongs to a stream with another request body"
        raise ConflictError(message, param="session_id", code="session_conflict")
    return await resume(request, stream)


async def resume(request: Request, stream: Stream) -> Response:
    service, call = Service.of(request), Call.of(request.scope)
    registry, dialects = StreamRegistry.of(request), Dialects.of(request)
    first, framing = _first_wanted(request, stream.id), dialects.at(stream.origin.route).framing
    if stream.finished and first > len(stream.events):
        raise RequestError("Last-Event-ID is beyond the stream's end", param="last_event_id")
    if not (stream.finished or stream.call or service.draining):
        endpoint = dialects.endpoints[stream.origin.route]
        call.body_bytes = len(stream.origin.body)
        read = partial(orjson.loads, stream.origin.body)
        document = await service.work(call, read)
        reply = await endpoint.read(document, call, service)
        # Meanwhile it may have expired, or another reader may have started it.
        if registry.streams.get(stream.key) is not stream:
            raise unknown_stream()
        if not (stream.finished or stream.call):
            Producer(request, stream, reply, again=True).start()
    elif not (stream.finished or stream.call):
        raise UnavailableError("the server is shutting down", code="shutting_down")

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with registry.reading(stream):
            if stream.refusal and (refusal := await asyncio.shield(stream.refusal)):
                raise refusal
            call.backend_name = stream.backend_name
            async with aclosing(stream.follow(first, framing)) as events:
                await send_events(send, framing, events, service.config.server.ping_seconds)

    return WhileConnected(respond)
