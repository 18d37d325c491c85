"""POST /v1/responses/input_tokens"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from backends.contract.request import Chat
from gateway.dialects.counting import count_response
from gateway.dialects.responses.body import FIELD_NAMES, ResponsesBody
from gateway.dialects.responses.history import recall
from gateway.serving.call import Call
from gateway.serving.reading import read_document
from gateway.serving.service import Service


async def count_input_tokens(request: Request) -> Response:
    """The tokens of a response's prompt."""
    service = Service.of(request)
    call = Call.of(request.scope)
    call.field_names = FIELD_NAMES
    with call.admitted():
        sent = await read_document(request, ResponsesBody)
        document = (await recall(sent, call, service)).document
        body = await service.work(call, lambda: service.parse(ResponsesBody, document, call))

    def make_chat() -> Chat:
        return body.chat(body.toolbox(service.limits, call.ignored.add), call.open_seal)

    fields = {"object": "response.input_tokens"}
    return count_response(service, call, body.model, make_chat, fields)
