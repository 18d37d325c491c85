"""Turns a reply's deltas into bytes, off the event loop where they are many."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response

from backends.contract.output import Delta, join_deltas
from gateway.dialects.reply import Reply
from gateway.http.responses import JsonResponse
from gateway.serving.service import Service

T = TypeVar("T")
# About a millisecond's work.
_HEAVY = 1000


async def written_events(
    service: Service, reply: Reply, deltas: AsyncIterator[Delta], write: Callable[[Any], T]
) -> AsyncGenerator[T]:
    call, allowance = reply.call, service.allowance_of(reply.call)

    def write_all(delta: Delta, scores: int | None) -> list[T]:
        events = [write(event) for event in reply.events(delta)]
        if not reply.keeps_deltas and (scores := delta.scores if scores is None else scores):
            allowance.free_scores(scores)
        return events

    async def written(events: Callable[[], Iterable[Any]], *, is_heavy: bool) -> list[T]:
        return await service.write(call, lambda: list(map(write, events())), is_heavy=is_heavy)

    # They may repeat parts of the request, and all of the reply.
    for event in await written(reply.first_events, is_heavy=reply.keeps_deltas and call.is_large):
        yield event
    reply.awaits_delta = True
    async for delta in deltas:
        reply.awaits_delta = False
        # Weighing a long echo would be heavy work itself.
        is_long = delta.prompt is not None and len(delta.prompt.tokens) > _HEAVY
        scores = None if is_long else delta.scores
        is_heavy = scores is None or reply.weight(delta, scores) > _HEAVY
        for event in await service.write(
            call, partial(write_all, delta, scores), is_heavy=is_heavy
        ):
            yield event
        reply.awaits_delta = True
    reply.awaits_delta = False
    await reply.conclude(service)
    is_heavy = reply.keeps_deltas and (call.is_large or allowance.scores > _HEAVY)
    for event in await written(reply.last_events, is_heavy=is_heavy):
        yield event


async def whole_response(service: Service, reply: Reply, deltas: list[Delta]) -> Response:
    def build() -> Any:
        by_choice: dict[int, list[Delta]] = {}
        for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        return reply.whole([join_deltas(each) for _, each in sorted(by_choice.items())])

    # The first delta has the prompt's ids; with a vector, it is like all the others.
    first = deltas[0] if deltas else Delta()
    shown = reply.weight(first, 0) * (len(deltas) if first.vector else 1)
    weight = len(deltas) + shown + service.allowance_of(reply.call).scores
    is_heavy = weight > _HEAVY or (reply.keeps_deltas and reply.call.is_large)
    document = await service.write(reply.call, build, is_heavy=is_heavy)
    if changed := await reply.conclude(service):
        document = document | changed
    return await service.write(reply.call, partial(JsonResponse, document), is_heavy=is_heavy)
