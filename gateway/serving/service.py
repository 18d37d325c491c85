"""What all routes share, from start-up to draining."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from starlette.requests import Request

from backends.contract.errors import UnavailableError
from backends.contract.sender import Sender
from backends.isolation.shares import TenantPool
from backends.runtime.stamps import state_of_weights
from gateway.config.schema import Config, KeyOptions
from gateway.http.documents import Json
from gateway.http.fields import M, UnknownFieldLog, validate
from gateway.serving.catalog import Catalog
from gateway.serving.keys import Keyring
from gateway.serving.loader import run_on_daemon_thread
from gateway.serving.memory import RequestAllowance, RequestMemory
from gateway.serving.metrics import Metrics
from gateway.serving.model_entry import ModelEntry
from gateway.serving.pause import Pause
from gateway.serving.request_state import RequestState
from gateway.serving.response_store import ResponseStore
from gateway.serving.right_of_way import RightOfWay
from gateway.serving.seal import Seal
from gateway.serving.weight_updates import WeightUpdates

T = TypeVar("T")
# Tokens or logprobs that take about a millisecond to write, which the event loop can afford.
LIGHT_COST = 1000
# They share the GIL with the event loop, so more would only slow it.
_THREADS = 2
_HUGE_BODY_BYTES = 512 << 10
# The time that interrupted requests get to send their error.
_ERROR_SECONDS = 2.0


class Service:
    """The models, clients, stores and threads of one server."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.limits = config.limits
        self.seal = Seal(config.server)
        self._updates = WeightUpdates(are_expected=config.server.lora_dir is not None)
        self.catalog = Catalog(self._updates.applied(config.backends), config.limits.unload_seconds)
        self.pause = Pause()
        self.right_of_way = RightOfWay()
        self.keyring = Keyring(config.keys)
        self.responses = ResponseStore(config.server, self.keyring.client_ids)
        self.memory = RequestMemory(config.limits.request_memory)
        self.metrics = Metrics(self.catalog.entries, self.memory)
        self.started_at = int(time.time())
        self.draining = False
        self.one_download = asyncio.Lock()
        # Each with the number of `tracking` blocks that it is in.
        self.open_requests: Counter[RequestState] = Counter()
        self._one_change = asyncio.Lock()
        self._request_numbers = itertools.count()
        self._unknown_fields = UnknownFieldLog()
        # Apart, so that seconds of one kind of work do not hold up milliseconds of another.
        self._large_bodies = TenantPool(_THREADS)
        self._huge_bodies = TenantPool(_THREADS)
        self._heavy_replies = TenantPool(_THREADS)

    @staticmethod
    def of(request: Request) -> Service:
        service: Service = request.app.state.service
        return service

    def replace_keys(self, keys: tuple[KeyOptions, ...]) -> None:
        self.keyring.replace(keys)
        self.responses.client_ids = self.keyring.client_ids
        self.config = replace(self.config, keys=keys)

    async def replace_backends(self, config: Config) -> None:
        """Take over a config's backends, or raise `StartupError` and keep the old ones."""
        async with self.changing_models():
            await self.catalog.replace(self._updates.applied(config.backends))
            state = config.store_state
            self.config = replace(self.config, backends=config.backends, store_state=state)

    async def update_weights(
        self, entries: list[ModelEntry], folder: Path, version: str | None
    ) -> None:
        """Serve a model with a folder's weights, or raise `StartupError` and keep the old ones."""
        state = await run_on_daemon_thread(partial(state_of_weights, folder))
        configs = [entry.config for entry in entries]
        updates = self._updates.plus(configs, str(folder), state, version)
        await self.catalog.replace(updates.applied(self.config.backends), only=entries[0].name)
        self._updates = updates

    @contextlib.asynccontextmanager
    async def changing_models(self) -> AsyncIterator[None]:
        """Be alone in changing the catalog."""
        async with self._one_change:
            yield
            self.metrics.follow(self.catalog.entries)

    async def run_sized(self, state: RequestState, work: Callable[[], T]) -> T:
        """Do work that grows with all that a request holds: its body and its logprobs.

        Only a small request's is done on the event loop.
        """
        if state.body_bytes >= _HUGE_BODY_BYTES:
            return await self._huge_bodies.run(state.tenant, work)
        if state.has_large_body:
            return await self._large_bodies.run(state.tenant, work)
        scores = state.allowance.scores if state.allowance else 0
        return await self.run_if_heavy(state, work, is_heavy=scores > LIGHT_COST)

    async def run_if_heavy(
        self, state: RequestState, work: Callable[[], T], *, is_heavy: bool
    ) -> T:
        """Do work that grows with a reply: on a thread if it `is_heavy`."""
        if is_heavy:
            return await self._heavy_replies.run(state.tenant, work)
        return work()

    def validate(self, state: RequestState, body_type: type[M], document: Json) -> M:
        """Validate a request's body, and record the fields that will have no effect."""
        return validate(body_type, document, self.limits, self._unknown_fields, state.ignored)

    def allowance_of(self, state: RequestState) -> RequestAllowance:
        if state.allowance is None:
            state.allowance = RequestAllowance(self.memory, self.limits, state.tenant)
        return state.allowance

    def sender_of(self, state: RequestState) -> Sender:
        """Return what a backend gets to know about a request's origin."""
        return Sender(
            client_id=state.client_id,
            tenant=state.tenant,
            # Not the header's id, which clients choose.
            request_id=f"request {next(self._request_numbers)}",
            has_large_body=state.has_large_body,
            allowance=self.allowance_of(state),
            ignored=state.ignored,
        )

    @contextlib.contextmanager
    def tracking(self, state: RequestState) -> Iterator[None]:
        """Keep a request open. It is so until both its connection and its generation have ended."""
        self.open_requests[state] += 1
        try:
            yield
        finally:
            self.open_requests[state] -= 1
            if not self.open_requests[state]:
                del self.open_requests[state]
                if state.allowance:
                    state.allowance.close()

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuse new work, let running work finish for a while, then end it with an error."""
        self.draining = True
        await self._wait_for_requests(self.config.server.drain_seconds, hurry)
        for state in self.open_requests:
            state.interrupt(UnavailableError("the server is shutting down", code="shutting_down"))
        await self._wait_for_requests(_ERROR_SECONDS, asyncio.Event())

    async def _wait_for_requests(self, seconds: float, hurry: asyncio.Event) -> None:
        deadline = time.monotonic() + seconds
        while self.open_requests:
            if hurry.is_set() or time.monotonic() >= deadline:
                return
            await asyncio.sleep(0.02)
