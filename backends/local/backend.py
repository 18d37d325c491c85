"""A local model behind the asynchronous backend contract."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator, Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

import anyio

from backends.chat.messages.parts import media_parts
from backends.contract.backend import Backend, BackendInfo
from backends.contract.errors import RequestError
from backends.contract.identity import identity_of
from backends.contract.memory import MemoryPlan
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest
from backends.isolation.shares import Lane, Places
from backends.local.relay import DeltaRelay, Inbox
from backends.runtime.machine import return_free_memory
from backends.runtime.options import LocalOptions
from scheduler.sequence import Sequence
from scheduler.stats import Stats

if TYPE_CHECKING:
    from backends.chat.templates.template import ChatTemplate
    from backends.local.model import LocalModel
    from backends.local.opened import OpenedModel

# Each kind of preparing has its own threads, so that a slow kind holds up no other. Those for
# grammars and media mostly wait: for a process, a download or the vision tower.
_THREADS = {"small": 4, "large": 2, "grammar": 8, "media": 8, "disk": 2}


class LocalBackend(Backend):
    Options = LocalOptions
    kind: ClassVar[str] = "auto"
    model: LocalModel

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        # Between `plan` and `load`.
        self._opened: OpenedModel | None = None
        self._relay = DeltaRelay()
        self._lanes = {kind: Lane(threads) for kind, threads in _THREADS.items()}
        self._media_places = Places(
            options.media.requests, "requests with media to encode (media.requests)"
        )
        # Each tenant's choices that are on their way to the engine's queue.
        self._preparing: Counter[str] = Counter()
        # Thousands of texts to embed wait in the queue this many at a time.
        self._places = max(1, options.max_waiting // 8)
        # The model's own, and that with our details added. Each streamed chunk asks for it.
        self._info = BackendInfo(), BackendInfo()

    def fetch(self) -> None:
        from backends.local.drafting import drafters_options
        from backends.runtime.files import find_files

        find_files(self.options)
        if self.options.draft_model:
            find_files(drafters_options(self.options))

    def plan(self, predecessors: Collection[Self] = ()) -> MemoryPlan:
        return self._open(predecessors).plan

    def drop_plan(self) -> None:
        if self._opened:
            self._opened.close()
            self._opened = None

    def load(self) -> None:
        from backends.local.model import load_opened

        try:
            self._serve(load_opened(self._open(), self._relay.end_step))
        finally:
            self._opened = None
            return_free_memory()

    def adopt(self, predecessor: Self) -> bool:
        model = predecessor.model.with_settings(replace(self.options, download=False))
        if model is None:
            return False
        # One engine has one queue, and wakes one relay.
        self._relay = predecessor._relay
        self._preparing = predecessor._preparing
        self._serve(model)
        return True

    async def close(self) -> None:
        await anyio.to_thread.run_sync(self.model.close)

    def info(self) -> BackendInfo:
        if (known := self.model.info) is not self._info[0]:
            parts = self.model.identity_parts
            completed = replace(
                known,
                details={**known.details, **self._traits},
                tasks=(self.model.task,),
                weights_digest=self.model.weights_digest,
                default_sampling=self.model.default_sampling,
                identity=identity_of(known.fingerprint or "", parts),
                identity_parts=parts,
            )
            self._info = known, completed
        return self._info[1]

    def problem(self) -> str | None:
        return self.model.problem()

    def files_changed(self) -> bool:
        return self.model.stamps.are_outdated()

    def check_room(self) -> None:
        self.model.check_room(1, "", self._preparing)

    def stats(self) -> Stats:
        return self.model.stats()

    def template(self) -> ChatTemplate | None:
        return self.model.builder.template

    @contextlib.asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        self._relay.loop = asyncio.get_running_loop()
        inbox: Inbox = asyncio.Queue()
        places = min(request.choices, self._places) if request.pooling else request.choices
        self.model.check_room(places, request.sender.tenant, self._preparing)
        coming = Counter({request.sender.tenant: places})
        self._preparing += coming
        try:
            sequences = await self._prepare(request, inbox)
            if disk := self.model.disk:
                await self._lanes["disk"].run(
                    request.sender.tenant, partial(disk.restore, sequences)
                )
        finally:
            self._preparing -= coming
        deltas = _Deltas(self.model, inbox, sequences, request.n, places)
        try:
            yield deltas
        finally:
            self.model.engine.abort(sequences[: deltas.submitted])

    def _open(self, predecessors: Collection[Self] = ()) -> OpenedModel:
        from backends.local.opened import OpenedModel

        if self._opened is None:
            cores = [each.model.core for each in predecessors]
            self._opened = OpenedModel(replace(self.options, download=False), self.kind, cores)
        return self._opened

    def _serve(self, model: LocalModel) -> None:
        self.model = model
        template = model.builder.template
        self._traits = {**model.traits, **(template.formats if template else {})}

    async def _prepare(self, request: GenerationRequest, inbox: Inbox) -> list[Sequence]:
        builder, left = self.model.builder, threading.Event()
        kind = _kind_of_work(request, sees=builder.vision is not None)

        def check_wanted() -> None:
            if left.is_set():
                raise RequestError("the request was cancelled")
            if kind != "media":
                anyio.from_thread.check_cancelled()

        sink = partial(self._relay.post, inbox)
        prepare = partial(builder.sequences, request, sink, check_wanted)
        try:
            if kind != "media":
                return await self._lanes[kind].run(request.sender.tenant, prepare)
            with self._media_places.taken(request.sender.tenant):
                return await self._lanes[kind].run(request.sender.tenant, prepare, abandon=True)
        finally:
            left.set()


class CpuBackend(LocalBackend):
    kind = "cpu"


class CudaBackend(LocalBackend):
    kind = "cuda"


class TransformersBackend(LocalBackend):
    kind = "transformers"


def _kind_of_work(request: GenerationRequest, *, sees: bool) -> str:
    chats = [prompt for prompt in request.prompts if isinstance(prompt, Chat)]
    if sees and any(any(media_parts(chat.messages)) for chat in chats):
        return "media"
    if request.constraint or any(chat.tools for chat in chats):
        return "grammar"
    describes_prompt = request.return_prompt or request.prompt_logprobs is not None
    is_large = request.sender.has_large_body or any(request.known_tokens)
    return "large" if is_large or (describes_prompt and request.n > 1) else "small"


class _Deltas(AsyncIterator[Delta]):
    def __init__(
        self, model: LocalModel, inbox: Inbox, sequences: list[Sequence], n: int, places: int
    ) -> None:
        self._model, self._inbox, self._sequences, self._n = model, inbox, sequences, n
        self._unfinished, self.submitted = len(sequences), places
        model.submit(sequences[:places])

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        if isinstance(event := await self._inbox.get(), RequestError):
            self._unfinished = 0
            raise event
        self._unfinished -= event.finish_reason is not None
        if event.finish_reason and self.submitted < len(self._sequences):
            self._model.submit([self._sequences[self.submitted]], has_place=True)
            self.submitted += 1
        return event

    def tokens_worked(self) -> int:
        """A prompt counts once, however many choices it has."""
        prompts = (min(each.reached, each.prompt_length) for each in self._sequences[:: self._n])
        return sum(prompts) + sum(each.generated for each in self._sequences)
