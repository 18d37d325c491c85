"""POST /v1/messages/count_tokens"""

from __future__ import annotations

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from gateway.dialects.anthropic.body import CountBody
from gateway.dialects.dialect import parse_context
from gateway.serving.counting import count_response
from gateway.serving.reading import read_fields
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service


async def count_tokens(request: Request) -> Response:
    """The tokens of a conversation's prompt."""
    service = Service.of(request)
    state = RequestState.of(request.scope)
    with state.within_client_limits():
        body = await read_fields(request, CountBody)
    make_chat = partial(body.chat, parse_context(service, state))
    return count_response(service, state, body.model, make_chat, {})
