"""The way from a request to its deltas: choose a backend, fail over, and measure."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator

from backends.contract.errors import RequestError, UnavailableError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.serving.balancing import candidates, twins
from gateway.serving.call import Call
from gateway.serving.engagement import Engagement
from gateway.serving.measuring import Meter
from gateway.serving.metrics import Metrics, labels_of
from gateway.serving.slot import Slot
from gateway.serving.transcript import CannotContinueError, Resolution, Transcript

log = logging.getLogger("tidemill.request")

# A twin may be full with the other replies that have moved, or be back before its probe tells.
_PATIENCE_SECONDS, _RETRY_SECONDS = 10.0, 0.25


@contextlib.asynccontextmanager
async def dispatch(
    call: Call,
    slots: list[Slot],
    request: GenerationRequest,
    metrics: Metrics,
    transcript: Transcript | None = None,
) -> AsyncIterator[AsyncIterator[Delta]]:
    """With a `transcript`, the reply is kept in it, and goes on from whatever it holds. Choices'
    deltas then alternate strictly, so that timing cannot reorder them."""
    relay = _Relay(call, slots, request, metrics, transcript)
    await relay.start()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(relay.close)
        deltas = await stack.enter_async_context(contextlib.aclosing(relay.deltas()))
        if transcript:
            deltas = _in_turn(deltas, request.choices)
            stack.push_async_callback(deltas.aclose)
        yield await stack.enter_async_context(contextlib.aclosing(_measured(deltas, relay.meter)))


class _Relay:
    """Before the first delta any backend can step in; after it, one that gives the same bits."""

    def __init__(
        self,
        call: Call,
        slots: list[Slot],
        request: GenerationRequest,
        metrics: Metrics,
        transcript: Transcript | None,
    ) -> None:
        self._call, self._slots, self._request, self._metrics = call, slots, request, metrics
        self._transcript = transcript or Transcript(Resolution())
        self._is_kept = transcript is not None
        self.meter = Meter(metrics, call, slots[0], request)
        # The backends that have broken off, with how many deltas the reply had by then.
        self._broke_at: dict[Slot, int] = {}

    async def start(self) -> None:
        request = self._transcript.resolved(self._request)
        if identity := self._transcript.resolution.identity:
            return self._take_on(await self._find_maker(request, identity))
        untried = deque(candidates(self._slots, request))
        while untried:
            slot = untried.popleft()
            try:
                return self._take_on(await self._engage(slot, request))
            except RequestError as error:
                if not self._is_backends_fault(error):
                    raise
                if len(self._slots) > 1:
                    self._metrics.failovers.labels(*labels_of(slot)).inc()
                if not untried:
                    raise
        raise UnavailableError(f"no backend of {self._call.model!r} can serve now")

    async def deltas(self) -> AsyncGenerator[Delta]:
        may_move = len(self._slots) > 1 and self._present.identity and not self._request.pooling
        is_noted = may_move or self._is_kept
        while True:
            try:
                if (delta := await self._present.next_delta()) is None:
                    return
            except RequestError as error:
                if not (may_move and self._is_backends_fault(error) and await self._move()):
                    raise
                continue
            if not is_noted or self._transcript.add(delta):
                yield delta
            elif self._call.allowance:
                self._call.allowance.free_scores(delta.scores)

    async def close(self) -> None:
        self.meter.settle(self._present.deltas)
        await self._present.close()

    def _is_backends_fault(self, error: RequestError) -> bool:
        return error is not self._call.interruption and (error.status >= 500 or error.status == 429)

    async def _engage(self, slot: Slot, request: GenerationRequest) -> Engagement:
        engagement = Engagement(self._call, slot)
        await engagement.start(request, self.meter, has_rivals=len(self._slots) > 1)
        return engagement

    def _take_on(self, engagement: Engagement) -> None:
        self._present, slot = engagement, engagement.slot
        self._call.backend, self._call.backend_name = slot.backend, slot.label
        self.meter.follow(slot)
        self._transcript.begin_run(engagement.identity)

    def _obstacle(self, engagement: Engagement) -> str | None:
        """Says why this backend would not go on as the reply began, if so."""
        identity, first = self._transcript.resolution.identity, engagement.first_delta
        if engagement.identity != identity:
            return f"it was made by {identity}"
        if first and not self._transcript.has_same_media(first):
            return "its images or videos are no longer the same"
        return None

    async def _find_maker(self, request: GenerationRequest, identity: str) -> Engagement:
        """Finds a backend for a stored reply. One that is not loaded has yet to tell what it is."""
        cause, outage = f"it was made by {identity}", None
        for slot in self._slots:
            if slot.loaded and slot.backend.info().exact_identity not in (None, identity):
                continue
            try:
                engagement = await self._engage(slot, request)
            except RequestError as error:
                if error is self._call.interruption:
                    raise
                if self._is_backends_fault(error):
                    outage = error
                cause = str(error)
                continue
            if (obstacle := self._obstacle(engagement)) is None:
                return engagement
            cause = obstacle
            await engagement.close()
        raise outage or CannotContinueError(cause)

    async def _move(self) -> bool:
        lost, given = self._present, self._transcript.deltas
        await lost.close()
        self._broke_at[lost.slot] = given
        # A fault that comes of the request itself would come at the same place on each of them.
        spent = [slot for slot, deltas in self._broke_at.items() if deltas == given]
        twin = await self._find_twin(lost, self._transcript.resolved(self._request), spent)
        outcome = "continued" if twin else "lost"
        self._metrics.continuations.labels(*labels_of(lost.slot), outcome).inc()
        if twin:
            log.info("A reply moves from %s to %s", lost.slot.label, twin.slot.label)
            self._take_on(twin)
        return twin is not None

    async def _find_twin(
        self, lost: Engagement, request: GenerationRequest, spent: list[Slot]
    ) -> Engagement | None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while left := [
            s for s in twins(self._slots, lost.slot.kind, lost.identity) if s not in spent
        ]:
            for slot in left:
                try:
                    twin = await self._engage(slot, request)
                except RequestError as error:
                    if error is self._call.interruption:
                        raise
                    spent += [] if self._is_backends_fault(error) else [slot]
                    continue
                if self._obstacle(twin) is None:
                    return twin
                spent.append(slot)
                await twin.close()
            if time.monotonic() > deadline:
                break
            async with self._call.interruptible():
                await asyncio.sleep(_RETRY_SECONDS)
        return None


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
