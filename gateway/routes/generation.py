"""Chat, completions and the list of models."""

from __future__ import annotations

from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gateway.dialects.openai.endpoints import CHAT, COMPLETIONS, make_reply
from gateway.dialects.openai.reply import whole_choices
from gateway.http.body import read_json
from gateway.http.responses import JsonResponse, WhileConnected, large_json
from gateway.http.sse import as_events, send_events
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.slot import Slot
from gateway.streams.resuming import session_id_of, start_or_resume


async def chat(request: Request) -> Response:
    """Answer a conversation."""
    return await _generate(request, CHAT)


async def completions(request: Request) -> Response:
    """Continue or score text or token ids."""
    return await _generate(request, COMPLETIONS)


async def _generate(request: Request, route: str) -> Response:
    service, call = Service.of(request), Call.of(request.scope)
    document = await read_json(request, service.limits)
    # A session may be resuming, which needs no place in the queue.
    if "session_id" not in document and "x-session-id" not in request.headers:
        service.refuse_if_full(call, document.get("model"))
    reply = make_reply(call, route, document, service.limits, service.unknown_fields)
    body = reply.body
    session_id = session_id_of(request, body.session_id)
    if session_id and body.stream:
        return start_or_resume(request, session_id, document, reply)
    call.handles = reply.id, session_id

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with service.generate(call, body.model, reply.request) as deltas:
            if body.stream:
                async with aclosing(as_events(call, reply.chunks(deltas))) as events:
                    return await send_events(send, events, service.config.server.ping_seconds)
            choices = await whole_choices(deltas)
        response = await large_json(lambda: reply.whole(choices))
        await response(scope, receive, send)

    return WhileConnected(respond)


def _model_object(name: str, slots: list[Slot], created: int) -> dict[str, Any]:
    described: dict[str, Any] = {"id": name, "object": "model", "created": created}
    described["owned_by"] = "tidemill"
    if infos := [slot.backend.info() for slot in slots if slot.loaded]:
        lengths = [info.context_length for info in infos if info.context_length]
        described["max_model_len"] = min(lengths, default=None)
        described["backend"] = "; ".join(info.description for info in infos)
        described["exact"] = all(i.exact and i.fingerprint == infos[0].fingerprint for i in infos)
    return described


async def list_models(request: Request) -> Response:
    """The served models."""
    service = Service.of(request)
    models = service.catalog.models.items()
    data = [_model_object(name, slots, service.started_at) for name, slots in models]
    return JsonResponse({"object": "list", "data": data})


async def get_model(request: Request) -> Response:
    """One served model."""
    service = Service.of(request)
    name = service.catalog.resolve(request.path_params["name"])
    return JsonResponse(_model_object(name, service.catalog.models[name], service.started_at))


ROUTES = [
    Route(CHAT, chat, methods=["POST"]),
    Route(COMPLETIONS, completions, methods=["POST"]),
    Route("/v1/models", list_models),
    Route("/v1/models/{name:path}", get_model),
]
