"""The one handler behind every dialect's generating routes."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from gateway.dialects.dialect import Dialect, Endpoint
from gateway.dialects.reply import Reply
from gateway.dialects.writing import whole_response, written_events
from gateway.http.described import JSON, DescribedRoute
from gateway.http.framing import send_events
from gateway.http.responses import WhileConnected, as_request_error
from gateway.serving.call import Call
from gateway.serving.reading import read_document
from gateway.serving.service import Service
from gateway.streams.resuming import RESUMING_PARAMETERS, session_id_of, start_or_resume

# By default that is 45 s, which is under the minute that proxies wait for a reply's headers.
_PINGS_HELD_BACK = 3


def route_of(dialect: Dialect, endpoint: Endpoint) -> DescribedRoute:
    resuming = ("X-Session-Id", *RESUMING_PARAMETERS) if endpoint.can_stream else ()
    operation = replace(
        endpoint.operation,
        media_types=(JSON, dialect.framing.media_type) if endpoint.can_stream else (JSON,),
        parameters=(*endpoint.operation.parameters, *resuming),
    )
    handler = partial(_generate, dialect, endpoint)
    return DescribedRoute(endpoint.path, handler, operation, name=endpoint.name)


async def _generate(dialect: Dialect, endpoint: Endpoint, request: Request) -> Response:
    service, call = Service.of(request), Call.of(request.scope)
    document = await read_document(request, endpoint.body)
    # A session may be resuming, which needs no place in the queue.
    if "session_id" not in document and "x-session-id" not in request.headers:
        service.refuse_if_full(call, document.get("model"))
    reply = await endpoint.read(document, call, service)
    session_id = session_id_of(request, reply.session_id) if endpoint.can_stream else None
    ping_seconds = service.config.server.ping_seconds
    if reply.streams and ping_seconds:
        call.longest_silence = _PINGS_HELD_BACK * ping_seconds
    if session_id and reply.streams:
        return await start_or_resume(request, session_id, document, reply)
    call.handles = reply.id, session_id

    async def generate(scope: Scope, receive: Receive, send: Send) -> None:
        async with reply.generation(service) as deltas:
            if reply.streams:
                async with aclosing(_framed(service, dialect, reply, deltas)) as events:
                    ping = partial(_ping_event, reply)
                    return await send_events(send, dialect.framing, events, ping_seconds, ping)
            gathered = [delta async for delta in deltas]
        response = await whole_response(service, reply, gathered)
        await response(scope, receive, send)

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await generate(scope, receive, send)
        except RequestError as error:
            if not reply.refuses_in_stream(error, request.headers):
                raise
            await send_events(send, dialect.framing, _failure(dialect, reply, error), ping_seconds)

    return WhileConnected(respond)


def _ping_event(reply: Reply) -> Any:
    return reply.ping_event() if reply.awaits_delta else None


async def _framed(
    service: Service, dialect: Dialect, reply: Reply, deltas: AsyncIterator[Delta]
) -> AsyncGenerator[bytes]:
    try:
        async with aclosing(
            written_events(service, reply, deltas, dialect.framing.event)
        ) as events:
            async for event in events:
                yield event
    except Exception as failure:
        async for event in _failure(dialect, reply, as_request_error(failure)):
            yield event
    else:
        yield dialect.framing.end


async def _failure(dialect: Dialect, reply: Reply, error: RequestError) -> AsyncGenerator[bytes]:
    reply.awaits_delta = False
    reply.call.failure = error.code or error.kind
    own = reply.failure_event(error)
    yield dialect.error_event(error) if own is None else dialect.framing.event(own)
    yield dialect.framing.end
