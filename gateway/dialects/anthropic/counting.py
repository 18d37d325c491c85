"""POST /v1/messages/count_tokens"""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from backends.chat.parts import media_parts
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from gateway.dialects.anthropic.body import CountBody
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.serving.call import Call
from gateway.serving.reading import read_fields
from gateway.serving.service import Service
from gateway.serving.tokenizing import encode_prompt, find_template


async def count_tokens(request: Request) -> Response:
    """The tokens of a conversation's prompt."""
    service, call = Service.of(request), Call.of(request.scope)
    with call.admitted():
        body = await read_fields(request, CountBody)

    def read() -> tuple[Chat, bool]:
        chat = body.chat(service.limits, call.ignored.note)
        return chat, any(media_parts(chat.messages))

    async def count() -> int:
        with call.admitted():
            chat, has_media = await service.work(call, read)
            if not has_media and (found := await find_template(service, body.model)):
                return len(await encode_prompt(service, call, found[1], lambda: chat))
        # Only generating tells what an image comes to, or what an upstream server counts.
        one_token = GenerationRequest([chat], SamplingParams(max_tokens=1))
        async with service.generate(call, body.model, [one_token]) as deltas:
            async for _ in deltas:
                pass
        return call.totals().prompt_tokens

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        await JsonResponse({"input_tokens": await count()})(scope, receive, send)

    return WhileConnected(respond)
