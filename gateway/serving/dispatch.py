"""The way from a request to its deltas: choose a backend, fail over, and measure."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator

from backends.contract.errors import RequestError, UnavailableError, WrongTaskError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.http.responses import as_request_error
from gateway.serving.balancing import candidates
from gateway.serving.call import Call
from gateway.serving.measuring import Meter
from gateway.serving.metrics import Metrics, labels_of
from gateway.serving.slot import Slot


@contextlib.asynccontextmanager
async def dispatch(
    call: Call, slots: list[Slot], request: GenerationRequest, metrics: Metrics, *, in_turn: bool
) -> AsyncIterator[AsyncIterator[Delta]]:
    """With `in_turn`, choices' deltas alternate strictly, so that timing cannot reorder them."""
    untried = deque(candidates(slots, request))
    while untried:
        slot = untried.popleft()
        meter = Meter(metrics, call, slot, request)
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with call.interruptible():
                    deltas, early = await _enter(
                        stack, slot, request, meter, has_rivals=len(slots) > 1
                    )
            except RequestError as error:
                if error is call.interruption or (error.status < 500 and error.status != 429):
                    raise
                slot.breaker.note(error)
                if len(slots) > 1:
                    metrics.failovers.labels(*labels_of(slot)).inc()
                if untried:
                    continue
                raise
            call.backend, call.backend_name = slot.backend, slot.label
            relayed = _relay(call, slot, early, deltas)
            stack.push_async_callback(relayed.aclose)
            if in_turn:
                relayed = _in_turn(relayed, request.choices)
                stack.push_async_callback(relayed.aclose)
            measured = _measured(relayed, meter)
            yield await stack.enter_async_context(contextlib.aclosing(measured))
            return
    raise UnavailableError(f"no backend of {call.model!r} can serve now")


async def _enter(
    stack: contextlib.AsyncExitStack,
    slot: Slot,
    request: GenerationRequest,
    meter: Meter,
    *,
    has_rivals: bool,
) -> tuple[AsyncIterator[Delta], list[Delta]]:
    deltas: AsyncIterator[Delta] | None = None
    try:
        stack.enter_context(slot.occupied(request.choices))
        await slot.require_ready()
        if request.task not in slot.backend.info().tasks:
            raise WrongTaskError(request.task)
        deltas = await stack.enter_async_context(slot.backend.generate(request))
        # Until the first delta nothing has been sent, so another backend can step in.
        early = [await anext(deltas)] if has_rivals else []
        stack.callback(meter.settle, deltas)
        return deltas, early
    except asyncio.CancelledError:
        # A backend that refuses or fails costs nothing, but one that the client stops has worked.
        meter.settle(deltas)
        raise
    except RequestError as error:
        if deltas is not None and error.status < 500:
            meter.settle(deltas)
        raise
    except Exception as failure:
        raise as_request_error(failure) from failure


async def _relay(
    call: Call, slot: Slot, early: list[Delta], deltas: AsyncIterator[Delta]
) -> AsyncGenerator[Delta]:
    for first in early:
        yield first
    while True:
        try:
            async with call.interruptible():
                delta = await anext(deltas, None)
        except RequestError as error:
            if error is not call.interruption:
                slot.breaker.note(error)
            raise
        if delta is None:
            slot.breaker.note(None)
            return
        yield delta


async def _in_turn(deltas: AsyncIterator[Delta], choices: int) -> AsyncGenerator[Delta]:
    turns, held = deque(range(choices)), defaultdict[int, deque[Delta]](deque)
    async for arrival in deltas:
        held[arrival.index].append(arrival)
        while turns and held[turns[0]]:
            delta = held[turns.popleft()].popleft()
            if not delta.finish_reason:
                turns.append(delta.index)
            yield delta


async def _measured(deltas: AsyncIterator[Delta], meter: Meter) -> AsyncGenerator[Delta]:
    async for delta in deltas:
        meter.note(delta)
        yield delta
