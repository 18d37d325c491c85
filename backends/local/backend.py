"""A local model behind the asynchronous backend contract."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import anyio

from backends.chat.messages.files import has_files
from backends.chat.messages.parts import media_parts
from backends.contract.backend import Backend, BackendInfo
from backends.contract.description import ModelDescription
from backends.contract.errors import RequestError
from backends.contract.memory import MemoryPlan
from backends.contract.output import Delta
from backends.contract.request import Chat, GenerationRequest
from backends.contract.sender import Sender
from backends.isolation.cancelling import cancelled_on_leaving
from backends.isolation.shares import Places, TenantPool
from backends.local.relay import DeltaRelay, Inbox
from backends.local.speech_deltas import SpeechDeltas
from backends.runtime.machine import return_free_memory
from backends.runtime.options import LocalOptions
from scheduler.sequence import Sequence
from scheduler.shares import share_of
from scheduler.stats import Stats

if TYPE_CHECKING:
    from backends.chat.templates.template import ChatTemplate
    from backends.local.model import LocalModel
    from backends.local.opened import OpenedModel
    from backends.runtime.stamps import FileStamps

T = TypeVar("T")

# Each kind of preparing has its own threads, so that a slow kind holds up no other. Those for
# grammars, media and speech mostly wait: for a process, a download, an encoder or the engine.
_THREADS = {"small": 4, "large": 2, "grammar": 8, "media": 8, "disk": 2, "speech": 16}


class LocalBackend(Backend):
    """Serves a model from this process. Its `kind` says which runner it may use."""

    Options = LocalOptions
    kind: ClassVar[str] = "auto"
    model: LocalModel

    def __init__(self, options: LocalOptions) -> None:
        super().__init__(options)
        # Between `plan` and `load`.
        self._opened: OpenedModel | None = None
        self._relay = DeltaRelay()
        self._pools = {name: TenantPool(threads) for name, threads in _THREADS.items()}
        self._media_places = Places(
            options.media.requests, "requests with media to encode (media.requests)"
        )
        # Each tenant's choices that are on their way to the engine's queue.
        self._preparing: Counter[str] = Counter()
        # Texts to embed and questions wait in the queue this many at a time.
        self._places_for_pooling = max(1, options.max_waiting // 8)
        # Each streamed chunk asks for `info`, so it is kept with what it was made from.
        self._info = BackendInfo()
        self._runner_info: BackendInfo | None = None
        self._described: tuple[FileStamps, ModelDescription] | None = None
        self._describing = threading.Lock()

    def fetch(self) -> None:
        from backends.runtime.draft_graph import draft_model_options
        from backends.runtime.files import find_files

        find_files(self.options)
        if of_draft := draft_model_options(self.options):
            find_files(of_draft)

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
        self._serve_beside(predecessor, model)
        return True

    async def close(self) -> None:
        await anyio.to_thread.run_sync(self.model.close)

    def info(self) -> BackendInfo:
        # It changes when the CPU takes over from a GPU.
        runner_info = self.model.info
        if runner_info is not self._runner_info:
            self._info = replace(
                runner_info,
                details={**runner_info.details, **self._traits},
                tasks=self.model.tasks,
                weights_digest=self.model.weights_digest,
                default_sampling=self.model.default_sampling,
                identity=self.model.identity,
                identity_parts=self.model.identity_parts,
                versions=self.model.versions,
            )
            self._runner_info = runner_info
        return self._info

    def describe(self) -> ModelDescription:
        from backends.local.description import describe_files
        from backends.runtime.files import find_files
        from backends.runtime.stamps import FileStamps

        if hasattr(self, "model"):
            return self.model.description
        # Building a tokenizer takes seconds, so it is done once for any number of requests.
        with self._describing:
            if self._described is None or self._described[0].are_outdated():
                options = replace(self.options, download=False)
                files = find_files(options)
                self._described = FileStamps(options, files), describe_files(options, files)
            return self._described[1]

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

    async def with_files_read(self, chat: Chat, sender: Sender) -> Chat:
        from backends.local.sequences import SequenceBuilder

        builder = self.model.builder
        if not isinstance(builder, SequenceBuilder):
            return chat
        read = partial(builder.with_pdfs_read, chat, GenerationRequest([chat], sender=sender))
        return await self._run_on("media", sender.tenant, read)

    def generate(
        self, request: GenerationRequest
    ) -> AbstractAsyncContextManager[AsyncIterator[Delta]]:
        return self._transcribe(request) if request.transcription else self._generate(request)

    @contextlib.asynccontextmanager
    async def _transcribe(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        tenant = request.sender.tenant
        with cancelled_on_leaving() as raise_if_cancelled, self._media_places.taken(tenant):
            start = partial(self.model.start_transcription, request, raise_if_cancelled)
            recording, receipts = await self._pools["media"].run(tenant, start, abandon=True)
            yield SpeechDeltas(recording, receipts.stamped, self._pools["speech"], tenant)

    @contextlib.asynccontextmanager
    async def _generate(self, request: GenerationRequest) -> AsyncIterator[AsyncIterator[Delta]]:
        self._relay.loop = asyncio.get_running_loop()
        inbox: Inbox = asyncio.Queue()
        places = request.choices
        if request.pooling or request.decision:
            places = min(places, self._places_for_pooling)
        elif request.sender.tenant:
            # More than a key's largest share of the queue could never be admitted at once.
            places = min(places, share_of(self.options.max_waiting, 0, is_shared=True))
        with self._reserved(places, request.sender.tenant):
            sequences = await self._build_sequences(request, inbox)
            await self._restore_from_disk(sequences, request.sender.tenant)
            deltas = _Deltas(self.model, inbox, sequences, request.n)
            deltas.submit(places)
        try:
            yield deltas
        finally:
            deltas.abort()

    @contextlib.contextmanager
    def _reserved(self, places: int, tenant: str) -> Iterator[None]:
        """Hold places in the engine's queue for a request that is being prepared, or refuse it."""
        self.model.check_room(places, tenant, self._preparing)
        self._preparing[tenant] += places
        try:
            yield
        finally:
            self._preparing[tenant] -= places

    async def _build_sequences(self, request: GenerationRequest, inbox: Inbox) -> list[Sequence]:
        """Render, tokenize and compile on a thread of the pool for such requests."""
        builder = self.model.builder
        pool = _pool_for(request, takes_images=builder.vision is not None)
        sink = partial(self._relay.post, inbox)
        build = partial(self.model.sequences, request, sink)
        return await self._run_on(pool, request.sender.tenant, build)

    async def _run_on(self, pool: str, tenant: str, work: Callable[[Callable[[], None]], T]) -> T:
        """Do work on a pool's thread, and give it a check that raises once its client has left."""
        if pool != "media":
            return await self._pools[pool].run(
                tenant, partial(work, anyio.from_thread.check_cancelled)
            )
        with cancelled_on_leaving() as raise_if_cancelled, self._media_places.taken(tenant):
            return await self._pools[pool].run(
                tenant, partial(work, raise_if_cancelled), abandon=True
            )

    async def _restore_from_disk(self, sequences: list[Sequence], tenant: str) -> None:
        disk = self.model.disk
        if disk and any(map(disk.is_worth_restoring, sequences)):
            await self._pools["disk"].run(tenant, partial(disk.restore, sequences))

    def _open(self, predecessors: Collection[Self] = ()) -> OpenedModel:
        from backends.local.opened import OpenedModel

        if self._opened is None:
            cores = [predecessor.model.core for predecessor in predecessors]
            self._opened = OpenedModel(replace(self.options, download=False), self.kind, cores)
        return self._opened

    def _serve_beside(self, other: LocalBackend, model: LocalModel) -> None:
        # One engine has one queue, and wakes one relay.
        self._relay = other._relay
        self._preparing = other._preparing
        self._serve(model)

    def _serve(self, model: LocalModel) -> None:
        self.model = model
        template = model.builder.template
        formats = template.formats if template else {}
        self._traits = {**model.traits, **formats}


class CpuBackend(LocalBackend):
    kind = "cpu"


class CudaBackend(LocalBackend):
    kind = "cuda"


class TransformersBackend(LocalBackend):
    kind = "transformers"


def _pool_for(request: GenerationRequest, *, takes_images: bool) -> str:
    """Return the key in `_THREADS` for the slowest kind of work that the request needs."""
    chats = [prompt for prompt in request.prompts if isinstance(prompt, Chat)]
    if any(has_files(chat.messages) for chat in chats):
        return "media"
    if takes_images and any(any(media_parts(chat.messages)) for chat in chats):
        return "media"
    if request.constraint or any(chat.tools for chat in chats):
        return "grammar"
    if request.sender.has_large_body or any(request.known_tokens):
        return "large"
    # Each choice gets a description of the whole prompt.
    describes_prompt = request.return_prompt or request.prompt_logprobs is not None
    return "large" if describes_prompt and request.n > 1 else "small"


class _Deltas(AsyncIterator[Delta]):
    """The deltas of one request's sequences. When one finishes, the next takes its place."""

    def __init__(self, model: LocalModel, inbox: Inbox, sequences: list[Sequence], n: int) -> None:
        self._model = model
        self._inbox = inbox
        self._sequences = sequences
        self._choices_per_prompt = n
        self._unfinished = len(sequences)
        self._submitted = 0

    def submit(self, count: int) -> None:
        """Hand the next sequences to the engine."""
        self._model.submit(self._sequences[self._submitted : self._submitted + count])
        self._submitted += count

    def abort(self) -> None:
        self._model.engine.abort(self._sequences[: self._submitted])

    async def __anext__(self) -> Delta:
        if not self._unfinished:
            raise StopAsyncIteration
        event = await self._inbox.get()
        if isinstance(event, RequestError):
            self._unfinished = 0
            raise event
        if event.finish_reason:
            self._unfinished -= 1
            if self._submitted < len(self._sequences):
                self.submit(1)
        return event

    def tokens_worked(self) -> int:
        """Return the tokens computed so far. A prompt counts once, however many choices it has."""
        first_choices = self._sequences[:: self._choices_per_prompt]
        prompt_tokens = sum(min(first.reached, first.prompt_length) for first in first_choices)
        return prompt_tokens + sum(sequence.generated for sequence in self._sequences)
