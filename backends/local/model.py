"""A loaded model with its engine thread. The server and the Python API both build on it."""

from __future__ import annotations

import logging
import queue
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from backends.contract.backend import BackendInfo
from backends.contract.errors import OverloadedError, RequestError, StartupError, UnavailableError
from backends.contract.output import Delta
from backends.contract.request import Task
from backends.contract.sampling import NEUTRAL, TUNING_FIELDS
from backends.devices.choosing import load_runner
from backends.local.disk_cache import DiskCache
from backends.local.drafting import ModelDrafter
from backends.local.identity import identity_parts
from backends.local.pooling import PoolingBuilder
from backends.local.sequences import SequenceBuilder, sampling_defaults
from backends.models.source import ModelSource
from backends.runtime.files import find_files
from backends.runtime.loaded import LoadedRunner
from backends.runtime.machine import return_free_memory, usable_cpus
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from backends.text.tokenizer import Tokenizer
from backends.weights.digest import WeightsDigest
from scheduler.policy import Scheduler
from scheduler.sequence import Sequence
from scheduler.speculation import PromptLookup, Speculation
from scheduler.stats import Stats
from scheduler.thread import EngineStoppedError, EngineThread, QueueFullError

log = logging.getLogger("tidemill.model")

_STOP_SECONDS = 3.0
# About where a step stops being bound by memory. A draft model's tokens are not free either.
_CHEAP_ROWS, _CHEAP_ROWS_WITH_MODEL = 12, 5


class LocalModel:
    def __init__(
        self,
        options: LocalOptions,
        kind: str = "auto",
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._watchdog_seconds, files = options.watchdog_seconds, find_files(options)
        self.stamps = FileStamps(options, files)
        with ExitStack() as resources, self.stamps.explaining_failures():
            resources.callback(return_free_memory)
            # First, so that it has the cores that importing leaves idle.
            threads = options.threads or usable_cpus()
            digest = WeightsDigest(files.weights, files.adapter, files.opened, threads)
            with closing(digest):
                source = open_source(options, files)
                if files.adapter:
                    log.info("Merging the adapter %s into %s", files.adapter, files.weights)
                log.info("Reading the weights, and compiling any kernels that are not cached")
                # Ranks and a later fallback must find the very files that were opened here.
                pinned = replace(options, **files.as_settings)
                self.loaded = loaded = load_runner(source, pinned, kind)
                resources.callback(loaded.runner.close)
                self.weights_digest, sizes = digest.result(), loaded.sizes
            self.task: Task = source.retrieval.task if source.retrieval else "generate"
            self.traits = {
                "architecture": source.config.model_type,
                "takes_images": bool(source.vision_encoder and source.tokenizer),
            } | ({"dimensions": loaded.vocabulary} if self.task == "embed" else {})
            self._builder: SequenceBuilder | PoolingBuilder | None = (
                PoolingBuilder(source, loaded.vocabulary, sizes.context_length)
                if source.retrieval
                else SequenceBuilder(source, options, loaded.vocabulary, sizes.context_length)
            )
            resources.callback(self._drop_builder)
            self.identity_parts = identity_parts(
                source, options, sizes.context_length, self.weights_digest
            )
            self.default_sampling = {} if source.retrieval else _default_sampling(source, options)
            speculation = _speculation(source, loaded, options, resources)
            self._scheduler = Scheduler(sizes.scheduler, speculation, loaded.runner.release)
            self.engine = EngineThread(self._scheduler, loaded.runner, after_step)
            resources.callback(self.engine.stop)
            self.disk: DiskCache | None = None
            if options.kv_cache_dir:
                self.disk = DiskCache(
                    options, loaded, self.identity_parts, self._scheduler, self.engine
                )
                resources.callback(self.disk.close)
            self._warm_up()
            self.stamps.check()
            self._resources = resources.pop_all()
        del source
        return_free_memory()

    @property
    def builder(self) -> SequenceBuilder | PoolingBuilder:
        if self._builder is None:
            raise UnavailableError("the engine has stopped")
        return self._builder

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.builder.tokenizer

    @property
    def info(self) -> BackendInfo:
        return (self.loaded.successor() or self.loaded).info

    def stats(self) -> Stats:
        stats = self.engine.stats()
        return self.disk.added_to(stats) if self.disk else stats

    def problem(self) -> str | None:
        if (stalled := self.engine.stalled_seconds()) > self._watchdog_seconds:
            return f"no step has finished for {stalled:.0f} seconds"
        return self.loaded.problem() if self.engine.alive else "the engine has stopped"

    def check_room(
        self, choices: int, tenant: str, preparing: Mapping[str, int] | None = None
    ) -> None:
        """Refuse before any work is spent on a request that the queue has no room for."""
        if choices > (limit := self._scheduler.config.max_waiting):
            message = (
                f"{choices} choices exceed the queue's limit of {limit} sequences (max_waiting)"
            )
            raise RequestError(message, param="n")
        with _engine_errors():
            self.engine.check_room(choices, tenant, preparing)

    def submit(self, sequences: list[Sequence], *, has_place: bool = False) -> None:
        with _engine_errors():
            self.engine.submit(sequences, has_place=has_place)

    def close(self) -> None:
        # The memory of a step that hangs cannot be freed under it.
        if self.engine.stop(_STOP_SECONDS):
            self._resources.close()

    def _drop_builder(self) -> None:
        """It holds the tokenizer and the vision tower."""
        self.builder.close()
        self._builder = None

    def _warm_up(self) -> None:
        events: queue.SimpleQueue[Delta | RequestError] = queue.SimpleQueue()
        self.submit(self.builder.sequences(self.builder.warm_up_request(), events.put))
        while isinstance(event := events.get(), Delta):
            if event.finish_reason:
                self._scheduler.stats = Stats()
                return
        raise StartupError(f"the model could not compute a token: {event}")


def _default_sampling(source: ModelSource, options: LocalOptions) -> dict[str, float]:
    defaults = sampling_defaults(source, options).with_defaults(NEUTRAL)
    values = {name: getattr(defaults, name) for name in TUNING_FIELDS}
    return {name: value for name, value in values.items() if value is not None}


def _speculation(
    source: ModelSource, loaded: LoadedRunner, options: LocalOptions, resources: ExitStack
) -> Speculation | None:
    may_speculate = options.speculation and loaded.exact and not source.retrieval
    if options.draft_model and not may_speculate:
        raise StartupError("a draft model needs speculation, and a model that our own decoder runs")
    if not may_speculate:
        return None
    if not options.draft_model:
        return Speculation(PromptLookup(), _CHEAP_ROWS)
    drafter = ModelDrafter(source, loaded, options)
    resources.callback(drafter.close)
    return Speculation(drafter, _CHEAP_ROWS_WITH_MODEL)


@contextmanager
def _engine_errors() -> Iterator[None]:
    try:
        yield
    except QueueFullError as error:
        raise OverloadedError(f"{error} (max_waiting)", code="queue_full") from error
    except EngineStoppedError as error:
        raise UnavailableError(str(error)) from error
