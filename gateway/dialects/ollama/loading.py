"""`keep_alive`, and requests that only load or unload a model."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import AsyncGenerator, AsyncIterator

from backends.contract.errors import RequestError
from backends.contract.output import Delta
from gateway.dialects.reply import Reply
from gateway.serving.service import Service

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\N{MICRO SIGN}s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = re.compile(rf"(\d{{1,19}}(?:\.\d{{0,19}})?)({'|'.join(_SECONDS)}|$)")
_A_YEAR = 365 * 24 * 3600


def seconds_of(keep_alive: float | str | None) -> float | None:
    """Of a number, or of a duration as Go writes them. A negative one is for ever."""
    if isinstance(keep_alive, str):
        parts = _PART.findall(size := keep_alive.removeprefix("-")[:100])
        if not parts or "".join(map("".join, parts)) != size:
            message = 'keep_alive must be seconds, or a duration such as "5m" or "1h30m"'
            raise RequestError(message, param="keep_alive")
        seconds = sum(float(number) * _SECONDS.get(unit, 1) for number, unit in parts)
        keep_alive = -seconds if keep_alive.startswith("-") else seconds
    return keep_alive if keep_alive is None or 0 <= keep_alive < _A_YEAR else math.inf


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
        call.ignored.note("keep_alive")
    async with contextlib.AsyncExitStack() as stack:
        if reply.requests:
            generation = service.generate(call, call.model, reply.requests)
            deltas = await stack.enter_async_context(generation)
        else:
            stack.enter_context(call.admitted())
            for slot in slots if seconds != 0 else ():
                await slot.require_ready()
            deltas = _only(Delta(finish_reason="unload" if seconds == 0 and unloadable else "load"))
        for slot in unloadable:
            if slot.loaded and seconds is not None:
                slot.keep_for(seconds)
        yield deltas


async def _only(delta: Delta) -> AsyncGenerator[Delta]:
    yield delta
