"""One backend's work on one request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

from backends.contract.backend import Backend, ReportsInfo
from backends.contract.errors import RequestError, WrongTaskError
from backends.contract.memory import NoRoomError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.http.responses import as_request_error
from gateway.serving.meter import Meter
from gateway.serving.model_entry import ModelEntry
from gateway.serving.request_state import RequestState


class Attempt:
    """Holds a backend's `generate` open, and tells its circuit breaker how it does."""

    def __init__(self, state: RequestState, entry: ModelEntry, meter: Meter) -> None:
        self.entry = entry
        self.deltas: AsyncIterator[Delta] | None = None
        # What describes the model that makes this reply, and that model's exact identity.
        self.info_source: ReportsInfo = entry.backend
        self.identity: str | None = None
        self._state = state
        self._meter = meter
        self._cleanup = AsyncExitStack()
        # The wait for the first delta, if `start` began it, until that delta is passed on.
        self._first: asyncio.Future[Delta] | None = None

    async def start(self, request: GenerationRequest, *, waits_for_delta: bool) -> None:
        """Have the backend admit the request. If this raises, nothing is held.

        With `waits_for_delta`, a failure before the first delta is raised here too, while any
        other backend can still step in.
        """
        async with AsyncExitStack() as stack:
            try:
                async with self._state.interruptible():
                    await self._enter(stack, request, waits_for_delta)
            except RequestError as error:
                self._note_failure(error)
                raise
            self.identity = self.info_source.info().exact_identity
            self._cleanup = stack.pop_all()

    @property
    def first_delta(self) -> Delta | None:
        """The delta that `start` has waited for, until `next_delta` returns it."""
        if self._first and self._first.done():
            return self._first.result()
        return None

    async def next_delta(self) -> Delta | None:
        """Wait for the backend's next delta. Return None after the last."""
        assert self.deltas is not None
        first = self._first
        self._first = None
        try:
            async with self._state.interruptible():
                delta = await (first or anext(self.deltas, None))
        except RequestError as error:
            self._note_failure(error)
            raise
        if delta is None:
            self.entry.breaker.note_success()
        return delta

    async def close(self) -> None:
        await self._cleanup.aclose()

    def _note_failure(self, error: RequestError) -> None:
        if error.status >= 500 and error is not self._state.interruption:
            self.entry.breaker.note_failure()

    def _require_task(self, request: GenerationRequest) -> None:
        tasks = self.entry.info.tasks
        if tasks and request.task not in tasks:
            raise WrongTaskError(request.task)

    async def _enter(
        self, stack: AsyncExitStack, request: GenerationRequest, waits_for_delta: bool
    ) -> None:
        try:
            # Before a load that would be in vain, and again once the tasks are known.
            self._require_task(request)
            backend = await stack.enter_async_context(self.entry.used(self._state, request.choices))
            self._require_task(request)
            # A busy event loop may hear of the admission only after the prompt is computed.
            self._meter.note_handover()
            self.deltas = await self._generate(stack, backend, request)
            self.info_source = self.deltas if isinstance(self.deltas, ReportsInfo) else backend
            if waits_for_delta:
                await self._wait_for_first(stack, self.deltas)
        except asyncio.CancelledError:
            # A backend that refuses or fails costs nothing, but one that is stopped has worked.
            self._meter.settle(self.deltas)
            raise
        except RequestError as error:
            if self.deltas is not None and error.status < 500:
                self._meter.settle(self.deltas)
            raise
        except Exception as failure:
            raise as_request_error(failure) from failure

    async def _generate(
        self, stack: AsyncExitStack, backend: Backend, request: GenerationRequest
    ) -> AsyncIterator[Delta]:
        try:
            return await stack.enter_async_context(backend.generate(request))
        except NoRoomError as error:
            if not await self.entry.make_room(error.plan):
                raise
        return await stack.enter_async_context(backend.generate(request))

    async def _wait_for_first(self, stack: AsyncExitStack, deltas: AsyncIterator[Delta]) -> None:
        first = asyncio.ensure_future(anext(deltas))
        self._first = first
        stack.push_async_callback(_cancel, first)
        await asyncio.wait([first], timeout=self._state.longest_silence)
        if first.done():
            # This raises the backend's error, if it has failed.
            first.result()


async def _cancel(future: asyncio.Future[Delta]) -> None:
    future.cancel()
    await asyncio.gather(future, return_exceptions=True)
