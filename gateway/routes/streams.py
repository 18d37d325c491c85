"""Resuming and cancelling."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import CancelledRequestError
from gateway.dialects.dialect import Dialects
from gateway.http.described import DescribedRoute, Operation
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.streams.registry import StreamRegistry
from gateway.streams.resuming import RESUMING_PARAMETERS, resume, stream_name, unknown_stream


async def get_stream(request: Request) -> Response:
    """Replay a resumable stream after Last-Event-ID, and follow it live."""
    client_id = RequestState.of(request.scope).client_id
    name = stream_name(request.path_params["session_id"])
    stream = StreamRegistry.of(request).streams.get((client_id, name))
    if stream is None:
        raise unknown_stream()
    return WhileConnected(await resume(request, stream))


async def cancel(request: Request) -> Response:
    """Stop a request by its session id or completion id."""
    registry = StreamRegistry.of(request)
    client_id = RequestState.of(request.scope).client_id
    given_id = request.path_params["id"]
    name = stream_name(given_id)
    streams = registry.named(client_id, name)
    running = {
        state
        for state in Service.of(request).open_requests
        if state.client_id == client_id and name in state.cancel_ids
    }
    if not (streams or running):
        raise unknown_stream()
    error = CancelledRequestError("the request was cancelled", code="cancelled")
    unfinished = [stream for stream in streams if not stream.finished]
    for stream in unfinished:
        if stream.producing:
            running.add(stream.producing)
        else:
            dialect = Dialects.of(request).at(stream.origin.route)
            registry.finish(stream, dialect, dialect.error_event(error, len(stream.events)))
    for state in running:
        state.interrupt(error)
    return JsonResponse({"id": given_id, "cancelled": bool(running or unfinished)})


_REPLAY = Operation(
    "Generation",
    "The events that were missed, then the live ones.",
    ("text/event-stream", "application/x-ndjson"),
    parameters=RESUMING_PARAMETERS,
)
_CANCEL = Operation("Generation", "`cancelled` is false if it had ended.")
ROUTES = [
    DescribedRoute("/v1/streams/{session_id}", get_stream, _REPLAY),
    DescribedRoute("/v1/cancel/{id}", cancel, _CANCEL, method="POST"),
]
