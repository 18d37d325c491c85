"""Chooses what runs a model: our CPU kernels, our CUDA kernels, or transformers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.contract.memory import ModelPart
from backends.cuda.probe import why_no_cuda
from backends.devices.failover import GpuFailover, both_failed, describe
from backends.devices.verdicts import why_not_trusted
from backends.models.decoder import Decoder
from backends.models.source import ModelSource
from backends.runtime.draft_graph import DraftGraph, open_draft_graph
from backends.runtime.loaded import LoadedRunner
from backends.runtime.machine import return_free_memory
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import Sizes

if TYPE_CHECKING:
    from backends.cpu.packed_weights import PackedWeights

log = logging.getLogger("tidemill.model")

_GPU_SETTINGS = ("gpu_memory_utilization",)
_CPU_SETTINGS = ("threads", "instruction_set", "activation_bits", "kv_cache_dtype")


@dataclass(frozen=True)
class Placement:
    """The runner that has been chosen for a model, with nothing loaded yet."""

    plan: Callable[[], list[ModelPart]]
    load: Callable[[], LoadedRunner]
    # Where a vision tower or an audio encoder runs beside it, or None if it can have neither.
    encoder_device: str | None = "cpu"
    runs_own_kernels: bool = False


def choose_placement(
    source: ModelSource, options: LocalOptions, kind: str, kept: PackedWeights | None = None
) -> Placement:
    """Choose a runner for a backend of this `kind`: auto, cpu, cuda or transformers.

    `kept` are the model's weights, if they are still loaded on the CPU from before a reload.
    """
    if source.speech:
        return _place_speech_decoder(source, options, kind, kept)
    if source.retrieval:
        if kind == "transformers" or options.tensor_parallel_size > 1:
            raise StartupError(
                "models that pool or classify run in one process, on our own kernels"
            )
        return _place_decoder(source, options, kind, kept)
    if kind != "transformers":
        try:
            return _place_decoder(source, options, kind, kept)
        except UnsupportedModelError as error:
            if kind != "auto" or source.path.is_file():
                raise
            log.warning("Running on transformers, which is slower and not exact: %s", error)
    return _place_on_transformers(source, options)


def _place_on_transformers(source: ModelSource, options: LocalOptions) -> Placement:
    from backends.cpu.loading import choose_isa
    from backends.cpu.logits_sampler import LogitsSampler
    from backends.transformers.loading import load_on_transformers, plan_on_transformers

    device = options.device.lower()
    if device != "cpu":
        obstacle = why_no_cuda()
        if obstacle and device == "cuda":
            raise StartupError(f"cannot use CUDA: {obstacle}")
        device = "cpu" if obstacle else "cuda"
    # Tokens are drawn by the same kernel as on our own CPU runner.
    sampler = partial(LogitsSampler, choose_isa(options.instruction_set), options.logits_chunk_size)
    return Placement(
        plan=partial(plan_on_transformers, source, options, device),
        load=partial(load_on_transformers, source, options, device, sampler),
        encoder_device=None,
    )


def _place_speech_decoder(
    source: ModelSource, options: LocalOptions, kind: str, kept: PackedWeights | None
) -> Placement:
    if kind == "transformers" or options.tensor_parallel_size > 1:
        raise StartupError("a speech model runs in one process, on our own kernels")
    if options.cpu_fallback:
        # The encoded windows would be lost with the GPU.
        reason = "a speech model cannot move from a GPU, as cpu_fallback asks"
        return _Loader(source, source.decoder, options, kept).on_cpu(reason, say_why=True)
    return _place_decoder(source, options, kind, kept)


def _place_decoder(
    source: ModelSource, options: LocalOptions, kind: str, kept: PackedWeights | None
) -> Placement:
    if source.vision:
        options = replace(options, longest_run=source.vision.longest_run(source.config))
    loader = _Loader(source, source.decoder, options, kept)
    device = options.device.lower()
    if device == "auto" and kind in ("cpu", "cuda"):
        device = kind
    if device == "cpu":
        return loader.on_cpu("the CPU was asked for")

    obstacle = why_no_cuda(options.tensor_parallel_size)
    if device == "auto" and not obstacle:
        cpu_setting = _setting_that_needs_the_cpu(options)
        if cpu_setting:
            return loader.on_cpu(f"{cpu_setting} is for the CPU", say_why=True)
        obstacle = why_not_trusted()
    if not obstacle:
        return loader.on_gpu()
    if options.cpu_fallback:
        return loader.fall_back(f"CUDA is not available: {obstacle}")
    if device == "cuda":
        raise StartupError(f"CUDA is not available: {obstacle}. Use --device cpu or --cpu-fallback")
    return loader.on_cpu(obstacle, say_why=True)


def _setting_that_needs_the_cpu(options: LocalOptions) -> str | None:
    names = ["kv_cache_dir", "draft_model"]
    # With a fallback, the settings of the CPU's kernels may be meant for that.
    if not options.cpu_fallback:
        names += _CPU_SETTINGS
    return _first_changed(options, names)


def _first_changed(options: LocalOptions, names: Iterable[str]) -> str | None:
    """Return the first of these settings that differs from its default, letter case aside."""
    defaults = LocalOptions(options.model)
    for name in names:
        if str(getattr(options, name)).lower() != str(getattr(defaults, name)).lower():
            return name
    return None


@dataclass(frozen=True)
class _Loader:
    """Makes the placements of a model that runs on our own kernels."""

    source: ModelSource
    decoder: Decoder
    options: LocalOptions
    kept: PackedWeights | None

    @cached_property
    def _draft(self) -> DraftGraph | None:
        return open_draft_graph(self.source, self.options)

    def on_cpu(self, reason: str, *, say_why: bool = False) -> Placement:
        if say_why:
            log.info("Using the CPU: %s", reason)
        if self.options.dtype.lower() == "float16":
            raise StartupError(f"dtype float16 is for a GPU, and the CPU is in use: {reason}")
        if setting := _first_changed(self.options, _GPU_SETTINGS):
            raise StartupError(f"{setting} is for a GPU, and this model runs on the CPU: {reason}")
        plan = partial(self._plan, "cpu", self.options, self.kept)
        return Placement(plan, partial(self._load_on_cpu, reason), runs_own_kernels=True)

    def on_gpu(self) -> Placement:
        setting = _first_changed(self.options, _CPU_SETTINGS)
        if setting and not self.options.cpu_fallback:
            raise StartupError(f"{setting} is for the CPU; use --device cpu or --cpu-fallback")
        try:
            parts = self._plan("cuda", self.options)
        except Exception as error:
            if not self.options.cpu_fallback:
                raise
            return self.fall_back(describe(error))
        # On the CPU, a tower outlasts a failure of the GPU, and needs no rank's process.
        is_alone = self.options.tensor_parallel_size == 1 and not self.options.cpu_fallback
        encoder_device = "cuda" if is_alone else "cpu"
        return Placement(lambda: parts, self._load_on_gpu, encoder_device, runs_own_kernels=True)

    def fall_back(self, cause: str) -> Placement:
        plan = partial(self._plan, "cpu", self._fallback_options(None))
        return Placement(plan, partial(self._start_on_fallback, cause), runs_own_kernels=True)

    def _load_on_cpu(self, reason: str) -> LoadedRunner:
        loaded = self._load("cpu", self.options, self._draft, self.kept)
        return replace(loaded, details={**loaded.details, "device_reason": reason})

    def _load_on_gpu(self) -> LoadedRunner:
        falls_back = self.options.cpu_fallback
        try:
            loaded = self._load("cuda", self.options)
        except Exception as error:
            if not falls_back:
                raise
            cause = describe(error)
        else:
            return GpuFailover(loaded, self._load_fallback if falls_back else None).loaded()
        # Outside the handler, whose traceback holds on to what was loaded so far.
        return_free_memory()
        return self._start_on_fallback(cause)

    def _start_on_fallback(self, cause: str) -> LoadedRunner:
        log.warning("Falling back to the CPU: %s", cause)
        try:
            return replace(self._load_fallback(None), fallback_reason=cause)
        except Exception as error:
            raise StartupError(both_failed(cause, describe(error))) from error

    def _load_fallback(self, running: Sizes | None) -> LoadedRunner:
        # A scheduler that started on the GPU drafts by lookup alone.
        draft = None if running else self._draft
        return self._load("cpu", self._fallback_options(running), draft)

    def _fallback_options(self, running: Sizes | None) -> LocalOptions:
        """Return options for one CPU process, within the limits of a `running` scheduler."""
        options = replace(self.options, tensor_parallel_size=1, kv_cache_memory=None, dtype="auto")
        if running:
            rows = running.scheduler.max_num_batched_tokens
            options = replace(
                options, max_model_len=running.context_length, max_num_batched_tokens=rows
            )
        return options

    def _plan(
        self, device: str, options: LocalOptions, kept: PackedWeights | None = None
    ) -> list[ModelPart]:
        if device == "cpu":
            from backends.cpu.loading import plan_on_cpu

            return plan_on_cpu(self.decoder, options, draft=self._draft, is_kept=kept is not None)
        if options.tensor_parallel_size > 1:
            from backends.devices.rank_runner import plan_on_gpu_ranks

            return plan_on_gpu_ranks(self.decoder)
        from backends.cuda.gpu import open_gpu
        from backends.cuda.loading import plan_on_cuda

        return plan_on_cuda(self.decoder, options, open_gpu())

    def _load(
        self,
        device: str,
        options: LocalOptions,
        draft: DraftGraph | None = None,
        kept: PackedWeights | None = None,
    ) -> LoadedRunner:
        if options.tensor_parallel_size > 1:
            from backends.devices.rank_runner import load_on_ranks

            return load_on_ranks(self.decoder, options, device)
        if device == "cpu":
            from backends.cpu.loading import load_on_cpu

            return load_on_cpu(self.decoder, options, draft=draft, kept=kept)
        from backends.cuda.gpu import open_gpu
        from backends.cuda.loading import load_on_cuda

        return load_on_cuda(self.decoder, options, open_gpu())
