"""Counts the tokens of a chat's prompt, for the APIs that have a route for it."""

from __future__ import annotations

from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.chat.messages.parts import media_parts
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from gateway.dialects.reply import Json
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.tokenizing import as_read_by, encode_prompt, find_template


def count_response(
    service: Service,
    call: Call,
    model: str | None,
    make_chat: Callable[[], Chat],
    other_fields: Json,
) -> Response:
    """Answer with `input_tokens`, beside the `other_fields`."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with call.admitted():
            chat = await service.work(call, make_chat)
            count = await _count_by_tokenizing(service, call, model, chat)
        if count is None:
            count = await _count_by_generating(service, call, model, chat)
        await JsonResponse(other_fields | {"input_tokens": count})(scope, receive, send)

    return WhileConnected(respond)


async def _count_by_tokenizing(
    service: Service, call: Call, model: str | None, chat: Chat
) -> int | None:
    """None where only the backend can tell: for images, truncation or an upstream server."""
    found = await find_template(service, model)
    if found is None or chat.truncate:
        return None
    backend, template = found
    read = await service.work(call, lambda: as_read_by(backend, chat, call))
    if await service.work(call, lambda: any(media_parts(read.messages))):
        return None
    return len(await encode_prompt(service, call, template, lambda: read))


async def _count_by_generating(service: Service, call: Call, model: str | None, chat: Chat) -> int:
    one_token = GenerationRequest([chat], SamplingParams(max_tokens=1))
    async with service.generate(call, model, [one_token]) as deltas:
        async for _ in deltas:
            pass
    return call.totals().prompt_tokens
