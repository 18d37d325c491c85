"""A local model behind the asynchronous backend contract."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, ClassVar, TypeAlias

import anyio

from backends.base import Backend, BackendInfo
from backends.errors import RequestError
from backends.local.options import LocalOptions
from backends.output import Delta
from backends.request import GenerationRequest
from scheduler.stats import Stats

if TYPE_CHECKING:
    from backends.local.model import LocalModel
    from backends.text.template import ChatTemplate

Inbox: TypeAlias = asyncio.Queue[Delta | RequestError]
PREPARING_THREADS = 4


class LocalBackend(Backend):
    Options = LocalOptions
    kind: ClassVar[str] = "auto"
    model: LocalModel

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._outbox: list[tuple[Inbox, Delta | RequestError]] = []
        self._preparers = anyio.CapacityLimiter(PREPARING_THREADS)

    def load(self) -> None:
        from backends.local.model import LocalModel

        self.model = LocalModel(self.options, self.kind, self._flush)

    async def close(self) -> None:
        await anyio.to_thread.run_sync(self.model.close)

    def info(self) -> BackendInfo:
        return self.model.info

    def problem(self) -> str | None:
        return self.model.problem()

    def stats(self) -> Stats:
        return self.model.engine.stats()

    def template(self) -> ChatTemplate | None:
        return self.model.admission.template

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        self._loop = asyncio.get_running_loop()
        inbox: Inbox = asyncio.Queue()
        self.model.check_room(request)
        sequences = await anyio.to_thread.run_sync(
            self.model.admission.sequences,
            request,
            lambda event: self._outbox.append((inbox, event)),
            limiter=self._preparers,
        )
        self.model.submit(sequences)
        try:
            async with contextlib.aclosing(_read(inbox, len(sequences))) as deltas:
                yield deltas
        finally:
            self.model.engine.abort(sequences)

    def _flush(self) -> None:
        """On the engine thread: wake the event loop once for a whole step's output."""
        if self._outbox and self._loop:
            events, self._outbox = self._outbox, []
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(_deliver, events)


class CpuBackend(LocalBackend):
    kind = "cpu"


class CudaBackend(LocalBackend):
    kind = "cuda"


class TransformersBackend(LocalBackend):
    kind = "transformers"


def _deliver(events: list[tuple[Inbox, Delta | RequestError]]) -> None:
    for inbox, event in events:
        inbox.put_nowait(event)


async def _read(inbox: Inbox, unfinished: int) -> AsyncGenerator[Delta]:
    while unfinished:
        if isinstance(event := await inbox.get(), RequestError):
            raise event
        unfinished -= event.finish_reason is not None
        yield event
