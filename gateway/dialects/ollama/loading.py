"""`keep_alive`, and requests that only load or unload a model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial

from backends.contract.durations import parse_keep_alive
from backends.contract.errors import RequestError
from backends.contract.output import Delta
from gateway.dialects.reply import Reply
from gateway.serving.call import Call
from gateway.serving.service import Service
from gateway.serving.slot import Slot


def seconds_of(keep_alive: float | str | None) -> float | None:
    try:
        return None if keep_alive is None else parse_keep_alive(keep_alive)
    except ValueError as error:
        raise RequestError(f"keep_alive: {error}", param="keep_alive") from None


@contextlib.asynccontextmanager
async def kept_alive(
    reply: Reply, service: Service, seconds: float | None
) -> AsyncIterator[AsyncIterator[Delta]]:
    """The reply's generation. One that has no request only sees to the model."""
    call, task = reply.call, reply.requests[0].task if reply.requests else "generate"
    call.model = service.catalog.resolve(reply.model, task)
    slots = service.catalog.models[call.model]
    unloadable = [] if seconds is None else [slot for slot in slots if slot.lazy]
    if seconds not in (None, math.inf) and len(unloadable) < len(slots):
        call.ignored.add("keep_alive")
    async with contextlib.AsyncExitStack() as stack:
        if reply.requests:
            generation = service.generate(call, call.model, reply.requests, reply.transcripts)
            deltas = await stack.enter_async_context(generation)
        else:
            stack.enter_context(call.admitted())
            if seconds != 0:
                await service.catalog.with_slots(call.model, partial(_load, call))
            deltas = _only(Delta(finish_reason="unload" if seconds == 0 and unloadable else "load"))
        # A reload may have replaced the slots meanwhile.
        for slot in service.catalog.models.get(call.model, ()):
            if slot.lazy and slot.loaded and seconds is not None:
                slot.keep_for(seconds)
        yield deltas


async def _load(call: Call, slots: list[Slot]) -> None:
    for slot in slots:
        async with slot.used(call):
            pass


async def _only(delta: Delta) -> AsyncGenerator[Delta]:
    yield delta
