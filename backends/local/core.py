"""The part of a loaded model that takes memory: its weights, its caches and its engine thread."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError
from backends.contract.identity import WEIGHTS
from backends.local.disk_cache import DiskCache
from backends.local.lazy_tower import LazyRunner, leaving_room_for_tower, why_no_room
from backends.local.opened import KeptWeights, OpenedModel
from backends.models.adapting import AdapterTargets
from backends.runtime.holders import Holders
from backends.runtime.ledger import LEDGER
from backends.runtime.loaded import LoadedRunner
from backends.runtime.options import LocalOptions
from backends.runtime.stamps import FileStamps
from scheduler.lookup import PromptLookup
from scheduler.policy import Scheduler
from scheduler.speculation import Speculation
from scheduler.thread import EngineThread

if TYPE_CHECKING:
    from backends.vision.tower import Tower

log = logging.getLogger("tidemill.model")

_STOP_SECONDS = 3.0

# A setting needs a core of its own unless it is listed here, so a new one cannot be dropped.
_REQUEST_SETTINGS = {
    "sampling",
    "logprobs_mode",
    "system_prompt",
    "max_tokens_cap",
    "clamp_max_tokens",
    "chat_template",
    "default_chat_template_kwargs",
    "truncation",
    "truncation_reserve",
    "truncation_margin",
    "grammar_bytes",
    "grammar_seconds",
    "watchdog_seconds",
    "allowed_local_media_path",
    "media",
    "weight_version",
}
# These need a new core, which can take over the weights of the old one.
_ENGINE_SETTINGS = {
    "threads",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_waiting",
    "kv_cache_memory",
    "kv_cache_dtype",
    "kv_cache_dir",
    "kv_cache_dir_size",
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "logits_chunk_size",
    "speculation",
    "draft_model",
}
# These count by the files that they lead to.
_FILE_SETTINGS = {"model", "revision", "base_model", "download", "updated_weights", "updated_state"}


class ModelCore:
    """A runner with its scheduler, its caches and its engine thread.

    Models that differ only in how they treat requests share one, which ends with the last of them.
    """

    def __init__(self, opened: OpenedModel, after_step: Callable[[], None]) -> None:
        options = opened.options
        self._options = options
        self._stamps = opened.stamps
        self._is_from_files = opened.is_from_files
        self._holders = Holders()
        opened.require_room()
        _log_start(opened)
        with ExitStack() as resources:
            self.tower = _open_tower(opened, resources) if opened.vision_parts else None
            with LEDGER.allotting, leaving_room_for_tower(opened.plan, options):
                loaded = opened.placement.load()
            self.loaded = loaded
            resources.callback(loaded.runner.close)
            self._adapter_targets = None
            if opened.runs_here and not opened.audio:
                self._adapter_targets = AdapterTargets(opened.source)
            self.audio_encoder = None
            if opened.audio and loaded.cross_cache:
                self.audio_encoder = opened.audio.load(loaded.cross_cache, resources)
            self.weights_digest = opened.weights_digest()
            self.revision = opened.files.revision if opened.is_from_files else None
            self.projector_digest = opened.projector_digest()
            speculation = _speculation(opened, loaded)
            self.scheduler = Scheduler(
                loaded.sizes.scheduler, speculation, loaded.runner.release, loaded.copy_block
            )
            self.engine = EngineThread(self.scheduler, loaded.runner, after_step)
            resources.callback(self.engine.stop)
            self.disk: DiskCache | None = None
            if options.kv_cache_dir:
                parts = {WEIGHTS: self.weights_digest}
                self.disk = DiskCache(options, loaded, parts, self.scheduler, self.engine)
                resources.callback(self.disk.close)
            if cause := why_no_room(opened.vision_parts):
                log.warning("As memory stands, pictures would be refused: %s", cause)
            self._resources = resources.pop_all()

    @property
    def adapter_targets(self) -> AdapterTargets:
        if self._adapter_targets is None:
            raise StartupError(
                "adapters run beside a language model that is on our own kernels, in one process; "
                "serve the adapter as the model, which merges it"
            )
        return self._adapter_targets

    def suits(self, options: LocalOptions, stamps: FileStamps) -> bool:
        """Return whether these settings and files would load to the same core."""
        if self._changed_settings(options):
            return False
        if self.tower and options.media.cache_bytes != self._options.media.cache_bytes:
            return False
        if self.audio_encoder and options.media.audio_windows != self._options.media.audio_windows:
            return False
        return self._has_weights_in(stamps)

    def lend_weights(self, options: LocalOptions, stamps: FileStamps) -> KeptWeights | None:
        """Hold the weights for a core with these settings and files, if it would load the same."""
        if self._changed_settings(options) - _ENGINE_SETTINGS:
            return None
        if not self._has_weights_in(stamps):
            return None
        from backends.cpu.runner import CpuRunner

        runner = self.loaded.runner
        if not (isinstance(runner, CpuRunner) and runner.weights.hold()):
            return None
        return KeptWeights(runner.weights, self.weights_digest)

    def cache_bytes_for(self, options: LocalOptions) -> int:
        """Return the size of the KV cache if these settings name the same model, and else 0."""
        if options.model != self._options.model:
            return 0
        return int(self.loaded.details.get("kv_cache_bytes", 0))

    def hold(self) -> None:
        self._holders.add()

    def close(self) -> None:
        """Let go of the core. This is due once for making it, and once for each `hold`."""
        if not self._holders.remove():
            return
        # The memory of a step that hangs cannot be freed under it.
        if self.engine.stop(_STOP_SECONDS):
            self.tower = None
            self._resources.close()

    def _has_weights_in(self, stamps: FileStamps) -> bool:
        return self._is_from_files and stamps.has_weights_of(self._stamps)

    def _changed_settings(self, options: LocalOptions) -> set[str]:
        """Name the settings that differ from ours and concern a core."""
        names = {setting.name for setting in fields(options)} - _REQUEST_SETTINGS - _FILE_SETTINGS
        return {name for name in names if getattr(options, name) != getattr(self._options, name)}


def _log_start(opened: OpenedModel) -> None:
    if opened.kept:
        log.info("Starting a new engine on the weights that are loaded")
        return
    if opened.files.adapter:
        log.info("Merging the adapter %s into %s", opened.files.adapter, opened.files.weights)
    log.info("Reading the weights, and compiling any kernels that are not cached")


def _open_tower(opened: OpenedModel, resources: ExitStack) -> Tower:
    from backends.vision.loading import check_servable, open_processor
    from backends.vision.tower import Tower

    assert opened.tower is not None
    processor = open_processor(opened.source)
    check_servable(opened.source, processor)
    runner = LazyRunner(opened.tower, opened.vision_parts, lambda: tower.unused_cache_bytes())
    tower: Tower = Tower(processor, runner, opened.options.media.cache_bytes)
    resources.callback(tower.close)
    return tower


def _speculation(opened: OpenedModel, loaded: LoadedRunner) -> Speculation | None:
    options = opened.options
    may_speculate = options.speculation and loaded.exact and opened.source.task == "generate"
    if options.draft_model and not may_speculate:
        raise StartupError("a draft model needs a model that generates on our own kernels")
    if options.draft_model and loaded.details["device"] != "cpu":
        raise StartupError("a draft model runs only beside a model on the CPU")
    if not may_speculate:
        return None
    # Like a cached prefix, a remembered reply lets one request speed up another.
    lookup = PromptLookup(remembers_replies=options.enable_prefix_caching)
    return Speculation(lookup, loaded.drafter)
