"""Connects an HTTP request to a resumable stream."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from hashlib import sha256
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.contract.errors import NotFoundError, OverloadedError, RequestError, UnavailableError
from gateway.dialects.dialect import Dialects
from gateway.dialects.reply import Reply
from gateway.http.framing import send_events
from gateway.http.responses import WhileConnected
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.transcript import Resolution
from gateway.streams.producer import Producer
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import NotResumableError, Origin, Stream

RESUMING_PARAMETERS = ("Last-Event-ID", "last_event_id")
_PLAIN_ID = re.compile("[!-~]{1,128}")


class ConflictError(RequestError):
    status = 409


def unknown_stream() -> NotFoundError:
    return NotFoundError("no such stream; it may have expired", code="stream_not_found")


def stream_name(session_id: str, encoding: str = "utf-8") -> str:
    """Returns the id itself, or its hash if it cannot stand in a path and in every event."""
    if _PLAIN_ID.fullmatch(session_id) and "/" not in session_id:
        return session_id
    return sha256(session_id.encode(encoding, "replace")).hexdigest()


def session_id_of(request: Request, field: str | None) -> str | None:
    """The body's field comes first: agents and proxies set the header for ends of their own."""
    if field:
        return stream_name(field)
    header = request.headers.get("x-session-id")
    # Starlette reads a header's bytes as Latin-1.
    return stream_name(header, "latin-1") if header else None


def _last_event_id(request: Request) -> str | None:
    return request.headers.get("last-event-id") or request.query_params.get("last_event_id")


def _first_wanted(request: Request, name: str) -> int:
    last = _last_event_id(request)
    if not last:
        return 0
    session_id, _, index = last.rpartition(":")
    is_of_another = bool(session_id) and stream_name(session_id) != name
    if is_of_another or not re.fullmatch("[0-9]{1,9}", index):
        raise RequestError(
            "Last-Event-ID must be this stream's SESSION:INDEX", param="last_event_id"
        )
    return int(index) + 1


async def start_or_resume(
    request: Request, name: str, document: dict[str, Any], reply: Reply
) -> Response:
    registry, route = StreamRegistry.of(request), request.scope["route"].path
    fields = {key: value for key, value in document.items() if key != "session_id"}
    write = partial(orjson.dumps, fields, option=orjson.OPT_SORT_KEYS)
    body = await Service.of(request).work(reply.call, write)
    newest = registry.streams.get((reply.call.owner, name))
    is_same_request = newest and (newest.origin.route, newest.origin.body) == (route, body)
    if _first_wanted(request, name):
        if newest is None:
            raise unknown_stream()
        if not is_same_request:
            message = "Last-Event-ID asks to resume, but this session's stream has another body"
            raise ConflictError(message, param="session_id", code="session_conflict")
        return await resume(request, newest)
    # A client that repeats a failed request wants another attempt, not the error again.
    if newest and is_same_request and not newest.has_failed:
        return await resume(request, newest)
    stopping = registry.supersede(newest) if newest else None
    origin = Origin(route, body, reply.id, reply.created, [Resolution() for _ in reply.requests])
    stream = Stream(reply.call.owner, name, origin)
    registry.add(stream)
    Producer(request, stream, reply, again=False).start(after=stopping)
    return await resume(request, stream)


async def resume(request: Request, stream: Stream) -> Response:
    service, call = Service.of(request), Call.of(request.scope)
    registry, dialects = StreamRegistry.of(request), Dialects.of(request)
    first, framing = _first_wanted(request, stream.id), dialects.at(stream.origin.route).framing
    if stream.finished and first > len(stream.events):
        raise RequestError("Last-Event-ID is beyond the stream's end", param="last_event_id")
    if not (stream.finished or stream.call):
        if service.draining:
            raise UnavailableError("the server is shutting down", code="shutting_down")
        await _produce_again(request, stream)
    wanted = first

    async def events() -> AsyncGenerator[bytes]:
        nonlocal wanted
        async with aclosing(stream.follow(first, framing)) as following:
            async for event in following:
                yield event
                wanted += 1

    def ping_event() -> Any:
        """It shows the reply as it stands, so it must not overtake an event."""
        has_all = wanted == len(stream.events)
        return stream.ping_event() if stream.ping_event and has_all else None

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with registry.reading(stream):
            if stream.refusal and (refusal := await asyncio.shield(stream.refusal)):
                raise refusal
            call.backend_name = stream.backend_name
            ping_seconds = service.config.server.ping_seconds
            async with aclosing(events()) as sent:
                await send_events(send, framing, sent, ping_seconds, ping_event)

    return WhileConnected(respond)


async def _produce_again(request: Request, stream: Stream) -> None:
    service, call = Service.of(request), Call.of(request.scope)
    dialects, route = Dialects.of(request), stream.origin.route
    call.body_bytes = len(stream.origin.body)
    document = await service.work(call, partial(orjson.loads, stream.origin.body))
    outcome: Reply | RequestError
    try:
        outcome = await dialects.endpoints[route].read(document, call, service)
    except (UnavailableError, OverloadedError):
        raise
    except RequestError as error:
        # Limits may be tighter now, or the response that it follows may have been deleted.
        outcome = NotResumableError(str(error))
    # Meanwhile it may have expired, or another reader may have started it.
    if StreamRegistry.of(request).streams.get(stream.key) is not stream:
        raise unknown_stream()
    if stream.finished or stream.call:
        return
    if isinstance(outcome, Reply):
        Producer(request, stream, outcome, again=True).start()
    else:
        dialect = dialects.at(route)
        stream.refusal = None
        stream.trailer = dialect.error_event(outcome, len(stream.events)) + dialect.framing.end
