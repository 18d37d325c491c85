"""A local model behind the asynchronous backend contract."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import anyio

from backends.chat.parts import media_parts
from backends.contract.backend import Backend, BackendInfo
from backends.contract.errors import OverloadedError, RequestError
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest
from backends.local.relay import DeltaRelay, Inbox
from backends.runtime.options import LocalOptions
from scheduler.sequence import Sequence
from scheduler.stats import Stats

if TYPE_CHECKING:
    from backends.chat.template import ChatTemplate
    from backends.local.model import LocalModel

PREPARING_THREADS = 4
# These mostly wait, for downloads or for the vision tower.
MEDIA_THREADS = 8


class LocalBackend(Backend):
    Options = LocalOptions
    kind: ClassVar[str] = "auto"
    model: LocalModel

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        self._relay = DeltaRelay()
        self._preparers = anyio.CapacityLimiter(PREPARING_THREADS)
        self._media_preparers = anyio.CapacityLimiter(MEDIA_THREADS)
        self._media_requests = 0
        # Each tenant's choices that are on their way to the engine's queue.
        self._preparing: Counter[str] = Counter()

    def load(self) -> None:
        from backends.local.model import LocalModel

        self.model = LocalModel(self.options, self.kind, self._relay.end_step)

    async def close(self) -> None:
        await anyio.to_thread.run_sync(self.model.close)

    def info(self) -> BackendInfo:
        return self.model.info

    def problem(self) -> str | None:
        return self.model.problem()

    def check_room(self) -> None:
        self.model.check_room(1, "", self._preparing)

    def stats(self) -> Stats:
        return self.model.engine.stats()

    def template(self) -> ChatTemplate | None:
        return self.model.builder.template

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        self._relay.loop = asyncio.get_running_loop()
        inbox: Inbox = asyncio.Queue()
        self.model.check_room(request.choices, request.tenant, self._preparing)
        coming = Counter({request.tenant: request.choices})
        self._preparing += coming
        try:
            sequences = await self._prepare(request, inbox)
        finally:
            self._preparing -= coming
        self.model.submit(sequences)
        try:
            async with contextlib.aclosing(_read(inbox, len(sequences))) as deltas:
                yield deltas
        finally:
            self.model.engine.abort(sequences)

    async def _prepare(self, request: GenerationRequest, inbox: Inbox) -> list[Sequence]:
        builder, left = self.model.builder, threading.Event()

        def check_wanted() -> None:
            if left.is_set():
                raise RequestError("the request was cancelled")

        sink = partial(self._relay.post, inbox)
        prepare = partial(builder.sequences, request, sink, check_wanted)
        chats = (prompt for prompt in request.prompts if isinstance(prompt, Chat))
        if not (builder.vision and any(any(media_parts(chat.messages)) for chat in chats)):
            return await anyio.to_thread.run_sync(prepare, limiter=self._preparers)
        if self._media_requests >= (most := self.options.media.requests):
            message = f"the limit of {most} requests with media to encode has been reached"
            raise OverloadedError(message, code="queue_full")
        self._media_requests += 1
        try:
            return await anyio.to_thread.run_sync(
                prepare, limiter=self._media_preparers, abandon_on_cancel=True
            )
        finally:
            self._media_requests -= 1
            left.set()


class CpuBackend(LocalBackend):
    kind = "cpu"


class CudaBackend(LocalBackend):
    kind = "cuda"


class TransformersBackend(LocalBackend):
    kind = "transformers"


async def _read(inbox: Inbox, unfinished: int) -> AsyncGenerator[Delta]:
    while unfinished:
        if isinstance(event := await inbox.get(), RequestError):
            raise event
        unfinished -= event.finish_reason is not None
        yield event
