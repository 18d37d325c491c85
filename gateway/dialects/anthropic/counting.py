"""POST /v1/messages/count_tokens"""

from __future__ import annotations

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.anthropic.body import CountBody
from gateway.dialects.counting import count_response
from gateway.serving.call import Call
from gateway.serving.reading import read_fields
from gateway.serving.service import Service


async def count_tokens(request: Request) -> Response:
    """The tokens of a conversation's prompt."""
    service, call = Service.of(request), Call.of(request.scope)
    with call.admitted():
        body = await read_fields(request, CountBody)
    make_chat = partial(body.chat, service.limits, call.ignored.add, call.open_seal)
    return count_response(service, call, body.model, make_chat, {})
