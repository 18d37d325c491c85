"""Connects an HTTP request to a resumable stream."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from hashlib import sha256
from typing import Any

import orjson
from starlette.requests import Request
from starlette.types import Send

from backends.contract.errors import (
    ConflictError,
    NotFoundError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from gateway.dialects.dialect import Dialects
from gateway.dialects.parsing import ParsedRequest
from gateway.http.documents import Json
from gateway.http.framing import event_stream
from gateway.pipeline.parsing import parse_request
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.transcript import Resolution
from gateway.streams.producer import Producer
from gateway.streams.registry import StreamRegistry
from gateway.streams.stream import NotResumableError, Origin, Stream

# Sends a response.
Responder = Callable[[Send], Awaitable[None]]

RESUMING_PARAMETERS = ("Last-Event-ID", "last_event_id")
_PLAIN_ID = re.compile("[!-~]{1,128}")


def unknown_stream() -> NotFoundError:
    return NotFoundError("no such stream; it may have expired", code="stream_not_found")


def stream_name(session_id: str, encoding: str = "utf-8") -> str:
    """Return the id itself, or its hash if it cannot stand in a path and in every event."""
    if _PLAIN_ID.fullmatch(session_id) and "/" not in session_id:
        return session_id
    return sha256(session_id.encode(encoding, "replace")).hexdigest()


def session_id_of(request: Request, field: str | None) -> str | None:
    """Return the name of the request's stream, from its `session_id` field or its header."""
    # The field comes first: agents and proxies set the header for ends of their own.
    if field:
        return stream_name(field)
    header = request.headers.get("x-session-id")
    # Starlette reads a header's bytes as Latin-1.
    return stream_name(header, "latin-1") if header else None


def _last_event_id(request: Request) -> str | None:
    return request.headers.get("last-event-id") or request.query_params.get("last_event_id")


def _first_wanted(request: Request, name: str) -> int:
    """Return the index of the first event that the client has not seen."""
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
    request: Request, name: str, document: Json, parsed: ParsedRequest
) -> Responder:
    """Answer from the session's stream if it has this body, and else start a new one."""
    registry = StreamRegistry.of(request)
    state = RequestState.of(request.scope)
    route = request.scope["route"].path
    fields = {key: value for key, value in document.items() if key != "session_id"}
    serialise = partial(orjson.dumps, fields, option=orjson.OPT_SORT_KEYS)
    body = await Service.of(request).run_sized(state, serialise)
    newest = registry.streams.get((state.client_id, name))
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
    resolutions = [Resolution() for _ in parsed.job.requests]
    origin = Origin(route, body, parsed.encoder.id, parsed.encoder.created, resolutions)
    stream = Stream(state.client_id, name, origin)
    registry.add(stream)
    Producer(request, stream, parsed, is_restart=False).start(after=stopping)
    return await resume(request, stream)


async def resume(request: Request, stream: Stream) -> Responder:
    """Prepare to send the events that the client has missed, and then the live ones."""
    service = Service.of(request)
    framing = Dialects.of(request).at(stream.origin.route).framing
    next_index = _first_wanted(request, stream.id)
    if stream.finished and next_index > len(stream.events):
        raise RequestError("Last-Event-ID is beyond the stream's end", param="last_event_id")
    if not (stream.finished or stream.producing):
        if service.draining:
            raise UnavailableError("the server is shutting down", code="shutting_down")
        await _produce_again(request, stream)

    def ping_event() -> Any:
        # It shows the reply as it stands, so it must not overtake an event.
        if stream.ping_event and next_index == len(stream.events):
            return stream.ping_event()
        return None

    async def respond(send: Send) -> None:
        nonlocal next_index
        with StreamRegistry.of(request).reading(stream):
            refusal = await asyncio.shield(stream.refusal) if stream.refusal else None
            if refusal:
                raise refusal
            RequestState.of(request.scope).backend_name = stream.backend_name
            ping_seconds = service.config.server.ping_seconds
            async with (
                event_stream(send, framing, ping_seconds, ping_event) as send_event,
                aclosing(stream.follow(next_index, framing)) as events,
            ):
                async for event in events:
                    await send_event(event)
                    next_index += 1

    return respond


async def _produce_again(request: Request, stream: Stream) -> None:
    """Parse the stored body of an unfinished stream, and start a producer for it."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    dialects = Dialects.of(request)
    route = stream.origin.route
    state.body_bytes = len(stream.origin.body)
    document = await service.run_sized(state, partial(orjson.loads, stream.origin.body))
    outcome: ParsedRequest | RequestError
    try:
        outcome = await parse_request(service, state, dialects.endpoints[route], document)
    except (UnavailableError, OverloadedError):
        raise
    except RequestError as error:
        # Limits may be tighter now, or the response that it follows may have been deleted.
        outcome = NotResumableError(str(error))
    # Meanwhile it may have expired, or another reader may have started it.
    if StreamRegistry.of(request).streams.get(stream.key) is not stream:
        raise unknown_stream()
    if stream.finished or stream.producing:
        return
    if isinstance(outcome, ParsedRequest):
        Producer(request, stream, outcome, is_restart=True).start()
    else:
        dialect = dialects.at(route)
        stream.refusal = None
        stream.trailer = dialect.error_event(outcome, len(stream.events)) + dialect.framing.end
