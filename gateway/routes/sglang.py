"""SGLang's endpoint."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from backends.contract.output import Delta, join_deltas
from backends.contract.request import GenerationRequest
from backends.contract.sglang import sglang_result
from gateway.dialects.openai.reply import whole_choices
from gateway.dialects.sglang.generate import GenerateBody
from gateway.http.responses import WhileConnected, large_json
from gateway.http.sse import as_events, send_events
from gateway.serving.call import Call
from gateway.serving.service import Service

Generations = list[tuple[GenerationRequest, AsyncIterator[Delta]]]


async def generate(request: Request) -> Response:
    """Generate and score, with SGLang's arguments and results."""
    service, call = Service.of(request), Call.of(request.scope)
    body = await service.read(request, GenerateBody)
    requests, as_list = body.to_requests(service.limits)

    def result(asked: GenerationRequest, choice: Delta) -> dict[str, Any]:
        made = sglang_result(asked, choice, with_text=body.return_text_in_logprobs)
        made["meta_info"] |= call.provenance()
        return made

    async def growing_results(generations: Generations) -> AsyncGenerator[dict[str, Any]]:
        """SGLang's events each repeat all that came before. Prompts are sent in turn."""
        first = 0
        for asked, deltas in generations:
            so_far: dict[int, Delta] = {}
            async for delta in deltas:
                earlier = [so_far[delta.index]] if delta.index in so_far else []
                so_far[delta.index] = whole = join_deltas([*earlier, delta])
                yield result(asked, whole) | {"index": first + delta.index}
            first += asked.choices

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as stack:
            generations = [
                (each, await stack.enter_async_context(service.generate(call, body.model, each)))
                for each in requests
            ]
            if body.stream:
                async with aclosing(as_events(call, growing_results(generations))) as events:
                    return await send_events(send, events, service.config.server.ping_seconds)
            done = [(asked, await whole_choices(deltas)) for asked, deltas in generations]

        def reply() -> Any:
            results = [result(asked, choice) for asked, choices in done for choice in choices]
            return results if as_list else results[0]

        await (await large_json(reply))(scope, receive, send)

    return WhileConnected(respond)


ROUTES = [Route("/generate", generate, methods=["POST"])]
