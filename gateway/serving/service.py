"""What all routes share, from start-up to draining."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import replace

from starlette.requests import Request

from backends.contract.errors import UnavailableError
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest
from gateway.config.schema import Config
from gateway.http.body import read_json
from gateway.http.fields import M, UnknownFields, parse
from gateway.serving.call import Call
from gateway.serving.catalog import Catalog
from gateway.serving.dispatch import dispatch
from gateway.serving.keys import Keyring
from gateway.serving.metrics import Metrics

_LAST_WORDS_SECONDS = 2.0


class Service:
    def __init__(self, config: Config) -> None:
        self.config, self.limits = config, config.limits
        self.catalog = Catalog(config.backends)
        self.keyring = Keyring(config.keys)
        self.metrics = Metrics(self.catalog.slots)
        self.unknown_fields = UnknownFields()
        self.started_at = int(time.time())
        self.draining = False
        self.calls: Counter[Call] = Counter()

    @staticmethod
    def of(request: Request) -> Service:
        service: Service = request.app.state.service
        return service

    async def read(self, request: Request, body_type: type[M]) -> M:
        return parse(body_type, await read_json(request, self.limits), self.unknown_fields)

    def refuse_if_full(self, call: Call, model: object) -> None:
        """A refusal costs far less before the body is validated, which tells in a flood."""
        if not isinstance(model, str | None):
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

    @contextlib.asynccontextmanager
    async def generate(
        self,
        call: Call,
        model: str | None,
        requests: Sequence[GenerationRequest],
        *,
        in_turn: bool = False,
    ) -> AsyncIterator[AsyncIterator[Delta]]:
        """Admits all requests or none. Their deltas come one request after the other, with the
        choices numbered through."""
        call.model = self.catalog.resolve(model)
        if len(self.keyring.accounts) > 1:
            requests = [replace(request, tenant=call.owner) for request in requests]
        slots = self.catalog.models[call.model]
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self.tracking(call))
            if call.account:
                stack.enter_context(call.account.admit())
            started = [
                await stack.enter_async_context(
                    dispatch(call, slots, request, self.metrics, in_turn=in_turn)
                )
                for request in requests
            ]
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
