"""Counts the tokens of a chat's prompt, for the APIs that have a route for it."""

from __future__ import annotations

from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Send

from backends.chat.messages.parts import media_parts
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from gateway.http.documents import Json
from gateway.http.responses import JsonResponse, WhileConnected
from gateway.serving.admission import admit
from gateway.serving.job import Job
from gateway.serving.request_state import RequestState
from gateway.serving.service import Service
from gateway.serving.tokenizing import as_read_by, encode_prompt, find_template, on_a_thread


def count_response(
    service: Service,
    state: RequestState,
    model: str | None,
    make_chat: Callable[[], Chat],
    other_fields: Json,
) -> Response:
    """Answer with `input_tokens`, beside the `other_fields`."""

    async def respond(send: Send) -> None:
        with state.within_client_limits():
            chat = await service.run_sized(state, make_chat)
            count = await _count_by_tokenizing(service, state, model, chat)
        if count is None:
            count = await _count_by_generating(service, state, model, chat)
        response = JsonResponse(other_fields | {"input_tokens": count})
        await response.send_to(send)

    return WhileConnected(respond)


async def _count_by_tokenizing(
    service: Service, state: RequestState, model: str | None, chat: Chat
) -> int | None:
    """Return the count, or None if only the backend can tell: images, truncation, an upstream."""
    tokenizing = await find_template(service, model)
    if tokenizing is None or chat.truncate:
        return None
    backend, template = tokenizing
    readable = await as_read_by(service, state, backend, chat)
    if await on_a_thread(service, state, lambda: any(media_parts(readable.messages))):
        return None
    return len(await encode_prompt(service, state, template, readable))


async def _count_by_generating(
    service: Service, state: RequestState, model: str | None, chat: Chat
) -> int:
    one_token = GenerationRequest([chat], SamplingParams(max_tokens=1))
    async with admit(service, state, Job(model, [one_token])) as deltas:
        async for _ in deltas:
            pass
    return state.progress.totals().prompt_tokens
