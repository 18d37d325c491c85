"""Resuming and cancelling."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.errors import CancelledRequestError
from gateway.dialects.dialect import Dialects
from gateway.http.described import DescribedRoute, Operation
from gateway.http.responses import JsonResponse
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.streams.registry import StreamRegistry
from gateway.streams.resuming import RESUMING_PARAMETERS, resume, stream_name, unknown_stream


async def get_stream(request: Request) -> Response:
    """Replay a resumable stream after Last-Event-ID, and follow it live."""
    key = Call.of(request.scope).owner, stream_name(request.path_params["session_id"])
    if (stream := StreamRegistry.of(request).streams.get(key)) is None:
        raise unknown_stream()
    return await resume(request, stream)


async def cancel(request: Request) -> Response:
    """Stop a request by its session id or completion id."""
    service, registry = Service.of(request), StreamRegistry.of(request)
    owner = Call.of(request.scope).owner
    given = request.path_params["id"]
    name = stream_name(given)
    streams = registry.named(owner, name)
    calls = {call for call in service.calls if call.owner == owner and name in call.handles}
    if not (streams or calls):
        raise unknown_stream()
    error = CancelledRequestError("the request was cancelled", code="cancelled")
    unfinished = [stream for stream in streams if not stream.finished]
    for stream in unfinished:
        if stream.call:
            calls.add(stream.call)
        else:
            dialect = Dialects.of(request).at(stream.origin.route)
            registry.finish(stream, dialect, dialect.error_event(error, len(stream.events)))
    for call in calls:
        call.interrupt(error)
    return JsonResponse({"id": given, "cancelled": bool(calls or unfinished)})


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
