"""The routes of the Responses API that do not generate."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.request import Chat
from gateway.dialects.dialect import parse_context
from gateway.dialects.responses.body import FIELD_NAMES, ResponsesBody
from gateway.dialects.responses.history import ResponseHistory, not_found
from gateway.http.fields import unsupported
from gateway.http.responses import JsonResponse
from gateway.serving.counting import count_response
from gateway.serving.reading import read_document
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service


async def count_input_tokens(request: Request) -> Response:
    """The tokens of a response's prompt."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    state.field_names = FIELD_NAMES
    with state.within_client_limits():
        sent = await read_document(request, ResponsesBody)
        document = await ResponseHistory(service, state).recall(sent)
        body = await service.run_sized(
            state, lambda: service.validate(state, ResponsesBody, document)
        )
    context = parse_context(service, state)

    def make_chat() -> Chat:
        return body.chat(body.toolbox(context), context)

    fields = {"object": "response.input_tokens"}
    return count_response(service, state, body.model, make_chat, fields)


async def get_response(request: Request) -> Response:
    """A stored response."""
    if request.query_params.get("stream", "false").lower() != "false":
        raise unsupported("stream", " for a stored response")
    response_id = request.path_params["response_id"]
    turn = await Service.of(request).responses.find(RequestState.of(request.scope), response_id)
    if turn is None:
        raise not_found(response_id)
    return Response(turn.response, media_type="application/json")


async def delete_response(request: Request) -> Response:
    """Forget a stored response."""
    response_id = request.path_params["response_id"]
    if not await Service.of(request).responses.delete(RequestState.of(request.scope), response_id):
        raise not_found(response_id)
    return JsonResponse({"id": response_id, "object": "response", "deleted": True})
