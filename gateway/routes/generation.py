"""The one handler behind every dialect's generating routes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from backends.contract.errors import RequestError
from gateway.dialects.dialect import Dialect, Endpoint
from gateway.dialects.encoder import Encoder
from gateway.dialects.parsing import ParsedRequest
from gateway.http.body import AUDIO
from gateway.http.described import DescribedRoute
from gateway.http.framing import event_stream
from gateway.http.responses import WhileConnected, as_request_error
from gateway.pipeline.parsing import parse_request
from gateway.pipeline.writer import ReplyWriter
from gateway.serving.admission import admit, shed_load
from gateway.serving.reading import read_document, read_form
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.streams.resuming import RESUMING_PARAMETERS, Responder, session_id_of, start_or_resume

# A stream's headers may wait for this many ping intervals, so that another backend can step in.
# By default that is 45 s, which is under the minute that proxies wait for them.
_PINGS_HELD_BACK = 3


def route_of(dialect: Dialect, endpoint: Endpoint) -> DescribedRoute:
    operation = endpoint.operation
    if endpoint.can_stream:
        media_types = (*operation.media_types, dialect.framing.media_type)
        operation = replace(operation, media_types=media_types)
    if endpoint.is_resumable:
        parameters = (*operation.parameters, "X-Session-Id", *RESUMING_PARAMETERS)
        operation = replace(operation, parameters=parameters)
    handler = partial(handle, dialect, endpoint)
    return DescribedRoute(endpoint.path, handler, operation, name=endpoint.name)


async def handle(dialect: Dialect, endpoint: Endpoint, request: Request) -> Response:
    """Read and parse a request. The response admits it, generates and encodes."""
    service = Service.of(request)
    state = RequestState.of(request.scope)

    if endpoint.operation.is_form:
        document = endpoint.body.respelled(await read_form(request, AUDIO))
    else:
        document = await read_document(request, endpoint.body)
    # A session may be resuming, which needs no place in the queue.
    if "session_id" not in document and "x-session-id" not in request.headers:
        shed_load(service, state, document.get("model"))

    parsed = await parse_request(service, state, endpoint, document)

    session_id = session_id_of(request, parsed.session_id) if endpoint.is_resumable else None
    ping_seconds = service.config.server.ping_seconds
    if parsed.streams and ping_seconds:
        state.longest_silence = _PINGS_HELD_BACK * ping_seconds
    if parsed.streams and session_id:
        respond = await start_or_resume(request, session_id, document, parsed)
        return WhileConnected(partial(_refusing_in_stream, request, dialect, parsed, respond))
    state.cancel_ids = (parsed.encoder.id, session_id)

    writer = ReplyWriter(service, state, endpoint, parsed)
    if parsed.streams:
        respond = partial(_send_stream, request, dialect, parsed, writer)
        return WhileConnected(partial(_refusing_in_stream, request, dialect, parsed, respond))
    return WhileConnected(partial(_send_whole, request, parsed, writer))


async def _send_whole(
    request: Request, parsed: ParsedRequest, writer: ReplyWriter, send: Send
) -> None:
    service = Service.of(request)
    state = RequestState.of(request.scope)
    async with admit(service, state, parsed.job) as deltas:
        gathered = [delta async for delta in deltas]
    response = await writer.whole(gathered)
    await response.send_to(send)


async def _send_stream(
    request: Request, dialect: Dialect, parsed: ParsedRequest, writer: ReplyWriter, send: Send
) -> None:
    service = Service.of(request)
    state = RequestState.of(request.scope)
    framing = dialect.framing
    ping_seconds = service.config.server.ping_seconds
    async with (
        admit(service, state, parsed.job) as deltas,
        event_stream(send, framing, ping_seconds, writer.ping_event) as send_event,
    ):
        try:
            await writer.stream(deltas, framing.event, send_event)
        except Exception as failure:
            await send_event(_failure_event(state, dialect, parsed.encoder, failure))
        await send_event(framing.end)


async def _refusing_in_stream(
    request: Request, dialect: Dialect, parsed: ParsedRequest, respond: Responder, send: Send
) -> None:
    """Respond. A client that ignores HTTP errors, such as Codex, gets a refusal as an event."""
    try:
        await respond(send)
    except RequestError as refusal:
        if not parsed.encoder.refuses_in_stream(refusal, request.headers):
            raise
        state = RequestState.of(request.scope)
        async with event_stream(send, dialect.framing, ping_seconds=0) as send_event:
            await send_event(_failure_event(state, dialect, parsed.encoder, refusal))
            await send_event(dialect.framing.end)


def _failure_event(
    state: RequestState, dialect: Dialect, encoder: Encoder, failure: Exception
) -> bytes:
    error = as_request_error(failure)
    state.note_failure(error)
    payload = encoder.failure_event(error)
    return dialect.error_event(error) if payload is None else dialect.framing.event(payload)
