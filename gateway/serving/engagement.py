"""One backend's work on one request."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from backends.contract.errors import RequestError, WrongTaskError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.http.responses import as_request_error
from gateway.serving.call import Call
from gateway.serving.measuring import Meter
from gateway.serving.slot import Slot


class Engagement:
    """Tells the slot's breaker how the backend does."""

    def __init__(self, call: Call, slot: Slot) -> None:
        self._call, self.slot = call, slot
        self._stack = contextlib.AsyncExitStack()
        self.deltas: AsyncIterator[Delta] | None = None
        self._early: list[Delta] = []
        # As of its first delta, when an upstream has just told it.
        self.identity: str | None = None

    async def start(self, request: GenerationRequest, meter: Meter, *, has_rivals: bool) -> None:
        """It holds nothing if this fails."""
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with self._call.interruptible():
                    await self._enter(stack, request, meter, has_rivals=has_rivals)
            except RequestError as error:
                self._note(error)
                raise
            self.identity, self._stack = self.slot.backend.info().exact_identity, stack.pop_all()

    @property
    def first_delta(self) -> Delta | None:
        """Right after the start, if that has waited for it."""
        return self._early[0] if self._early else None

    async def next_delta(self) -> Delta | None:
        if self._early:
            return self._early.pop()
        assert self.deltas is not None
        try:
            async with self._call.interruptible():
                delta = await anext(self.deltas, None)
        except RequestError as error:
            self._note(error)
            raise
        if delta is None:
            self.slot.breaker.note(None)
        return delta

    async def close(self) -> None:
        await self._stack.aclose()

    def _note(self, error: RequestError) -> None:
        if error is not self._call.interruption:
            self.slot.breaker.note(error)

    def _require_task(self, request: GenerationRequest) -> None:
        known = self.slot.backend.info() if self.slot.loaded else self.slot.known
        if known.tasks and request.task not in known.tasks:
            raise WrongTaskError(request.task)

    async def _enter(
        self,
        stack: contextlib.AsyncExitStack,
        request: GenerationRequest,
        meter: Meter,
        *,
        has_rivals: bool,
    ) -> None:
        slot = self.slot
        try:
            # Before a load that would be in vain, and again once the tasks are known.
            self._require_task(request)
            backend = await stack.enter_async_context(slot.used(self._call, request.choices))
            self._require_task(request)
            self.deltas = await stack.enter_async_context(backend.generate(request))
            meter.note_admission()
            # Until the first delta nothing has been sent, so any other backend can step in.
            self._early = [await anext(self.deltas)] if has_rivals else []
        except asyncio.CancelledError:
            # A backend that refuses or fails costs nothing, but one that is stopped has worked.
            meter.settle(self.deltas)
            raise
        except RequestError as error:
            if self.deltas is not None and error.status < 500:
                meter.settle(self.deltas)
            raise
        except Exception as failure:
            raise as_request_error(failure) from failure
