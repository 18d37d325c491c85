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
        # The wait for the first delta, if the start began it, until that delta is passed on.
        self._first: asyncio.Future[Delta] | None = None
        # As of its first delta, when an upstream has just told it.
        self.identity: str | None = None

    async def start(self, request: GenerationRequest, meter: Meter, *, has_rivals: bool) -> None:
        """If it `has_rivals`, it waits for the first delta too. It holds nothing if this fails."""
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
        return self._first.result() if self._first and self._first.done() else None

    async def next_delta(self) -> Delta | None:
        assert self.deltas is not None
        first, self._first = self._first, None
        try:
            async with self._call.interruptible():
                delta = await (first or anext(self.deltas, None))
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
            if has_rivals:
                await self._wait_for_first(stack, self.deltas)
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

    async def _wait_for_first(
        self, stack: contextlib.AsyncExitStack, deltas: AsyncIterator[Delta]
    ) -> None:
        """Until then nothing has been sent, so any other backend can step in."""
        self._first = first = asyncio.ensure_future(anext(deltas))
        stack.push_async_callback(_cancel, first)
        await asyncio.wait([first], timeout=self._call.longest_silence)
        if first.done():
            first.result()


async def _cancel(future: asyncio.Future[Delta]) -> None:
    future.cancel()
    await asyncio.gather(future, return_exceptions=True)
