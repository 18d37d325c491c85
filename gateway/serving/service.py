"""What all routes share, from start-up to draining."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import Request

from backends.contract.errors import UnavailableError, WrongTaskError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from backends.contract.sender import Sender
from backends.isolation.shares import Lane
from gateway.config.schema import BackendEntry, Config, KeyOptions
from gateway.http.fields import M, UnknownFields, parse
from gateway.serving.call import Call
from gateway.serving.catalog import Catalog
from gateway.serving.dispatch import dispatch
from gateway.serving.keys import Keyring
from gateway.serving.memory import CallAllowance, RequestMemory
from gateway.serving.metrics import Metrics
from gateway.serving.response_store import ResponseStore
from gateway.serving.seals import Seal
from gateway.serving.slot import Slot
from gateway.serving.transcript import Transcript

T = TypeVar("T")
_LAST_WORDS_SECONDS = 2.0
# They share the GIL with the event loop, so more would only slow it.
_THREADS = 2
_HUGE_BODY_BYTES = 512 << 10


class Service:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.limits = config.limits
        self.responses = ResponseStore(config.server, is_shared=len(config.keys) > 1)
        self.seal = Seal(config.server)
        self.catalog = Catalog(config.backends, config.limits.unload_seconds)
        self.keyring = Keyring(config.keys)
        self.memory = RequestMemory(config.limits.request_memory)
        self.metrics = Metrics(self.catalog.slots, self.memory)
        self._unknown_fields = UnknownFields()
        self.started_at = int(time.time())
        self.draining = False
        self.calls: Counter[Call] = Counter()
        self._call_numbers = itertools.count()
        # Apart, so that seconds of one kind do not hold up milliseconds of another.
        self._large_bodies, self._huge_bodies = Lane(_THREADS), Lane(_THREADS)
        self._heavy_replies = Lane(_THREADS)

    @staticmethod
    def of(request: Request) -> Service:
        service: Service = request.app.state.service
        return service

    def replace_keys(self, keys: tuple[KeyOptions, ...]) -> None:
        self.keyring.replace(keys)
        self.config = replace(self.config, keys=keys)

    async def replace_backends(self, entries: tuple[BackendEntry, ...]) -> None:
        """Take over these backends, or raise `StartupError` and keep the old ones."""
        await self.catalog.replace(entries)
        self.metrics.follow(self.catalog.slots)
        self.config = replace(self.config, backends=entries)

    async def work(self, call: Call, work: Callable[[], T]) -> T:
        """Work that grows with a request's body. Only a small one's is done on the event loop."""
        if not call.is_large:
            return work()
        lane = self._huge_bodies if call.body_bytes >= _HUGE_BODY_BYTES else self._large_bodies
        return await lane.run(call.tenant, work)

    async def write(self, call: Call, work: Callable[[], T], *, is_heavy: bool) -> T:
        """Work that grows with a reply."""
        return await self._heavy_replies.run(call.tenant, work) if is_heavy else work()

    def parse(self, kind: type[M], document: dict[str, Any], call: Call) -> M:
        return parse(kind, document, self.limits, self._unknown_fields, call.ignored.add)

    def allowance_of(self, call: Call) -> CallAllowance:
        if call.allowance is None:
            call.allowance = CallAllowance(self.memory, self.limits, call.tenant)
        return call.allowance

    def refuse_if_full(self, call: Call, model: object) -> None:
        """A refusal costs far less before the body is validated, which tells in a flood."""
        if not isinstance(model, str | None) or (model is None and len(self.catalog.models) > 1):
            return
        call.model = self.catalog.resolve(model)
        only, *others = self.catalog.models[call.model]
        if not others and only.status == "ready":
            only.backend.check_room()

    @contextlib.contextmanager
    def tracking(self, call: Call) -> Iterator[None]:
        """A call lasts as long as its HTTP request or its generation, whichever is longer."""
        self.calls[call] += 1
        try:
            yield
        finally:
            self.calls[call] -= 1
            if not self.calls[call]:
                del self.calls[call]
                if call.allowance:
                    call.allowance.close()

    @contextlib.asynccontextmanager
    async def generate(
        self,
        call: Call,
        model: str | None,
        requests: Sequence[GenerationRequest],
        transcripts: Sequence[Transcript] | None = None,
    ) -> AsyncIterator[AsyncIterator[Delta]]:
        """Admits all requests or none. Their deltas come one request after the other, with the
        choices numbered through. Each is kept in its own of any `transcripts`."""
        call.model = self.catalog.resolve(model, requests[0].task)
        sender = Sender(
            call.owner,
            call.tenant,
            f"request {next(self._call_numbers)}",
            call.is_large,
            self.allowance_of(call),
            call.ignored,
        )
        requests = [request.sent_by(sender) for request in requests]
        kept_in: Sequence[Transcript | None] = transcripts or [None] * len(requests)
        stack = contextlib.AsyncExitStack()

        async def dispatch_all(slots: list[Slot]) -> list[AsyncIterator[Delta]]:
            async with contextlib.AsyncExitStack() as attempt:
                started = [
                    await attempt.enter_async_context(
                        dispatch(call, slots, request, self.metrics, transcript)
                    )
                    for request, transcript in zip(requests, kept_in, strict=True)
                ]
                stack.push_async_exit(attempt.pop_all())
                return started

        async with stack:
            stack.enter_context(self.tracking(call))
            stack.enter_context(call.admitted())
            try:
                started = await self.catalog.with_slots(call.model, dispatch_all)
            except WrongTaskError as error:
                raise WrongTaskError(error.task, self.catalog.advice(error.task)) from None
            if len(started) == 1:
                yield started[0]
            else:
                yield await stack.enter_async_context(
                    contextlib.aclosing(_chained(requests, started))
                )

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuse new work, let running work finish for a while, then end it with an error."""
        self.draining = True
        await self._wait_for_calls(self.config.server.drain_seconds, hurry)
        for call in self.calls:
            call.interrupt(UnavailableError("the server is shutting down", code="shutting_down"))
        await self._wait_for_calls(_LAST_WORDS_SECONDS, asyncio.Event())

    async def _wait_for_calls(self, seconds: float, hurry: asyncio.Event) -> None:
        deadline = time.monotonic() + seconds
        while self.calls and time.monotonic() < deadline and not hurry.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


async def _chained(
    requests: Sequence[GenerationRequest], started: Sequence[AsyncIterator[Delta]]
) -> AsyncGenerator[Delta]:
    first = 0
    for request, deltas in zip(requests, started, strict=True):
        async for delta in deltas:
            yield replace(delta, index=first + delta.index)
        first += request.choices
