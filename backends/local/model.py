"""A loaded model with its engine thread. The server and the Python API both build on it."""

from __future__ import annotations

import copy
import queue
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from backends.contract.backend import BackendInfo
from backends.contract.errors import (
    OverloadedError,
    RequestError,
    StartupError,
    UnavailableError,
    WrongTaskError,
)
from backends.contract.identity import WEIGHTS, identity_of
from backends.contract.output import Delta
from backends.contract.request import GenerationRequest, Task
from backends.contract.sampling import NEUTRAL, TUNING_FIELDS
from backends.contract.tasks import TASKS_OF_KIND
from backends.local.adapters import AdapterSettings, LoadedAdapter
from backends.local.choice import Sink
from backends.local.core import ModelCore
from backends.local.defaults import sampling_defaults
from backends.local.description import describe
from backends.local.disk_cache import DiskCache
from backends.local.identity import identity_parts
from backends.local.opened import OpenedModel
from backends.local.pooling import PoolingBuilder
from backends.local.prompts import never_cancelled
from backends.local.receipts import ReceiptWriter
from backends.local.sequences import SequenceBuilder
from backends.local.speech import Transcriber
from backends.models.source import ModelSource
from backends.models.updating import replaces_all
from backends.runtime.files import find_files
from backends.runtime.holders import Holders
from backends.runtime.ledger import LEDGER
from backends.runtime.loaded import LoadedRunner
from backends.runtime.machine import return_free_memory
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from backends.speech.model import SpeechModel
from backends.speech.recording import Recording
from backends.text.tokenizer import Tokenizer
from backends.weights.in_memory import LentTensors
from scheduler.sequence import Sequence
from scheduler.stats import Stats
from scheduler.thread import EngineStoppedError, EngineThread, QueueFullError


def load_model(options: LocalOptions, kind: str = "auto") -> LocalModel:
    """Load a model into the memory that is free."""
    try:
        return load_opened(OpenedModel(options, kind))
    finally:
        return_free_memory()


def load_opened(
    opened: OpenedModel,
    after_step: Callable[[], None] = lambda: None,
    *,
    like: LocalModel | None = None,
) -> LocalModel:
    """Load a model whose files are open, and warm it up. `after_step` follows each step.

    It may be `like` a loaded model in all but its weights.
    """
    with ExitStack() as on_failure, closing(opened), opened.stamps.explaining_failures():
        with closing(ModelCore(opened, after_step)) as core:
            model = like and like._on_core(core, opened)
            model = model or LocalModel(core, opened.source, opened.options, opened.stamps)
        on_failure.callback(model.close)
        model.warm_up()
        opened.stamps.check()
        on_failure.pop_all()
    return model


class LocalModel:
    """A core, with the settings by which requests become its sequences."""

    def __init__(
        self, core: ModelCore, source: ModelSource, options: LocalOptions, stamps: FileStamps
    ) -> None:
        self.core = core
        self.options = options
        self.stamps = stamps
        self.adapter: LoadedAdapter | None = None
        vocabulary = core.loaded.vocabulary
        context_length = core.loaded.sizes.context_length
        self.task: Task = source.task
        self.tasks = TASKS_OF_KIND[self.task]
        # Its additions to `BackendInfo.details`.
        self.traits = {
            "architecture": source.config.model_type,
            "takes_images": core.tower is not None,
        }
        if self.task == "embed":
            self.traits["dimensions"] = vocabulary
        self.identity_parts = identity_parts(
            source,
            options,
            core.loaded.sizes.wanted_context_length,
            core.weights_digest,
            core.tower.fingerprint if core.tower else None,
            core.projector_digest,
        )
        self.default_sampling: dict[str, float] = {}
        # None once the model is closed.
        self._builder: SequenceBuilder | PoolingBuilder | Transcriber | None
        if core.audio_encoder:
            speech = SpeechModel(source, context_length, core.audio_encoder, core.engine)
            self._builder = Transcriber(speech, options.media.audio_seconds)
        elif source.retrieval:
            self._builder = PoolingBuilder(source, options, vocabulary, context_length)
            self.tasks = self._builder.tasks
        else:
            self.default_sampling = _default_sampling(source, options)
            self._builder = SequenceBuilder(
                source, options, vocabulary, context_length, core.tower, core.loaded.sizes.scheduler
            )
        self.description = describe(source, options, self._builder.template, context_length)
        # Models that differ only in their weights share the builder's processes.
        self._builder_holders = Holders()
        core.hold()

    def with_settings(self, options: LocalOptions) -> LocalModel | None:
        """Make another model on the same core, or return None if it would need its own."""
        files = find_files(options)
        stamps = FileStamps(options, files)
        if not self.core.suits(options, stamps):
            return None
        with ExitStack() as on_failure, stamps.explaining_failures():
            model = LocalModel(self.core, open_source(options, files), options, stamps)
            on_failure.callback(model.close)
            stamps.check()
            on_failure.pop_all()
        return model

    def with_weights(self, options: LocalOptions, lent: LentTensors | None = None) -> LocalModel:
        """Load the same model with the `updated_weights` of these options, or with tensors."""
        # A retrieval model's settings are read together with its tokenizer.
        tokenizer = self.tokenizer if self.task == "generate" else None
        if lent and options.updated_weights:
            # The last update's folder may be gone, so it is read only if it has something to add.
            at_start = replace(options, updated_weights=None)
            if replaces_all(open_source(at_start, tokenizer=tokenizer), lent.tensors):
                options = at_start
        opened = OpenedModel(options, "auto", [self.core], tokenizer=tokenizer, lent=lent)
        return load_opened(opened, like=self)

    def with_adapter(self, adapter: LoadedAdapter) -> LocalModel:
        """Make a model on the same core, whose sequences have this adapter."""
        model = self._with_settings_of(adapter.settings) or self._sharing_builder(self.core)
        assert not isinstance(model.builder, Transcriber)
        model.adapter = adapter
        model.builder.adapter = adapter.packed
        model.identity_parts = model.identity_parts | {"adapter": adapter.packed.digest.hex()}
        LEDGER.book(model, adapter.packed.size, lambda: 0)
        return model

    def _with_settings_of(self, settings: AdapterSettings) -> LocalModel | None:
        """Make a model with an adapter's template and defaults, if it has any of its own."""
        if self.task != "generate":
            return None
        if self.options.chat_template:
            settings = replace(settings, chat_template=None)
        tokenizer = self.tokenizer and settings.applied(self.tokenizer)
        if tokenizer is self.tokenizer and not settings.generation_config:
            return None
        # No weights are read here, and the folder of an update may be gone.
        at_start = replace(self.options, download=False, updated_weights=None)
        source = open_source(at_start, tokenizer=tokenizer)
        generation_config = settings.generation_config or source.generation_config
        source = replace(source, generation_config=generation_config)
        return LocalModel(self.core, source, self.options, self.stamps)

    def _on_core(self, core: ModelCore, opened: OpenedModel) -> LocalModel | None:
        """Make the same model on a core with other weights, if the builder suits that."""
        sizes = core.loaded.sizes
        if core.tower or core.audio_encoder or sizes.context_length != self.info.context_length:
            return None
        model = self._sharing_builder(core)
        model.options = opened.options
        model.stamps = opened.stamps
        model.identity_parts = self.identity_parts | {WEIGHTS: core.weights_digest}
        return model

    def _sharing_builder(self, core: ModelCore) -> LocalModel:
        model = copy.copy(self)
        model._builder = copy.copy(self.builder)
        model._builder_holders.add()
        model.core = core
        core.hold()
        return model

    @property
    def loaded(self) -> LoadedRunner:
        return self.core.loaded

    @property
    def engine(self) -> EngineThread:
        return self.core.engine

    @property
    def disk(self) -> DiskCache | None:
        return self.core.disk

    @property
    def weights_digest(self) -> str:
        return self.core.weights_digest

    @property
    def versions(self) -> dict[str, str]:
        """The fields by which a reply tells which weights made it."""
        versions = {}
        if self.options.weight_version is not None:
            versions["weight_version"] = self.options.weight_version
        if self.adapter:
            versions["adapter_version"] = self.adapter.version
        return versions

    @property
    def builder(self) -> SequenceBuilder | PoolingBuilder | Transcriber:
        if self._builder is None:
            raise UnavailableError("the engine has stopped")
        return self._builder

    @property
    def transcriber(self) -> Transcriber:
        if not isinstance(self.builder, Transcriber):
            raise WrongTaskError("transcribe")
        return self.builder

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.builder.tokenizer

    @property
    def info(self) -> BackendInfo:
        return (self.loaded.successor() or self.loaded).info

    @property
    def identity(self) -> str:
        return identity_of(self.info.fingerprint or "", self.identity_parts)

    def stats(self) -> Stats:
        stats = self.engine.stats()
        return self.disk.added_to(stats) if self.disk else stats

    def problem(self) -> str | None:
        stalled = self.engine.stalled_seconds()
        if stalled > self.options.watchdog_seconds:
            return f"no step has finished for {stalled:.0f} seconds"
        return self.loaded.problem() if self.engine.alive else "the engine has stopped"

    def sequences(
        self,
        request: GenerationRequest,
        sink: Sink,
        raise_if_cancelled: Callable[[], None] = never_cancelled,
    ) -> list[Sequence]:
        """Return a request's sequences. Their deltas go to `sink`, each last one with a receipt."""
        writer = ReceiptWriter(self, request)
        sequences = self.builder.sequences(
            writer.request, writer.stamping(sink), raise_if_cancelled
        )
        writer.note_sequences(sequences)
        return sequences

    def start_transcription(
        self, request: GenerationRequest, raise_if_cancelled: Callable[[], None]
    ) -> tuple[Recording, ReceiptWriter]:
        """Check a request, and decode its file. It blocks."""
        writer = ReceiptWriter(self, request)
        recording = self.transcriber.start(writer.request, raise_if_cancelled)
        writer.note_recording()
        return recording, writer

    def check_room(
        self, choices: int, tenant: str, preparing: Mapping[str, int] | None = None
    ) -> None:
        """Refuse before any work is spent on a request that the queue has no room for."""
        if choices > (limit := self.core.scheduler.config.max_waiting):
            message = (
                f"{choices} choices exceed the queue's limit of {limit} sequences (max_waiting)"
            )
            raise RequestError(message, param="n")
        with _engine_errors():
            self.engine.check_room(choices, tenant, preparing)

    def submit(self, sequences: list[Sequence]) -> None:
        """Queue sequences. Whoever shares the engine with others asks `check_room` first."""
        with _engine_errors():
            self.engine.submit(sequences)

    def close(self) -> None:
        builder = self._builder
        self._builder = None
        if builder is None:
            return
        self.core.close()
        LEDGER.release(self)
        self.adapter = None
        # Collecting garbage halts all threads for longer than a step, so only the last does it.
        if self._builder_holders.remove():
            builder.close()
            del builder
            return_free_memory()

    def warm_up(self) -> None:
        """Compute a token, before any request has come."""
        if isinstance(self.builder, Transcriber):
            # Loading its encoder has run the kernels.
            return
        events: queue.SimpleQueue[Delta | RequestError] = queue.SimpleQueue()
        self.submit(self.builder.sequences(self.builder.warm_up_request(), events.put))
        while True:
            event = events.get()
            if isinstance(event, RequestError):
                raise StartupError(f"the model could not compute a token: {event}")
            if event.finish_reason:
                break
        self.core.scheduler.stats = Stats()


def _default_sampling(source: ModelSource, options: LocalOptions) -> dict[str, float]:
    defaults = sampling_defaults(source, options).with_defaults(NEUTRAL)
    values = {name: getattr(defaults, name) for name in TUNING_FIELDS}
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def _engine_errors() -> Iterator[None]:
    """Turn the engine thread's refusals into errors for a client."""
    try:
        yield
    except QueueFullError as error:
        raise OverloadedError(f"{error} (max_waiting)", code="queue_full") from error
    except EngineStoppedError as error:
        raise UnavailableError(str(error)) from error
