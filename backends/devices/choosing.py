"""Chooses what runs a model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.contract.memory import ModelPart
from backends.cuda.probe import why_no_cuda
from backends.devices.failover import GpuFailover, both_failed, describe
from backends.devices.verdicts import why_not_trusted
from backends.models.decoder import Decoder
from backends.models.source import ModelSource
from backends.runtime.loaded import LoadedRunner
from backends.runtime.machine import return_free_memory
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import Sizes

if TYPE_CHECKING:
    from backends.cpu.packed_weights import PackedWeights

log = logging.getLogger("tidemill.model")

_FOR_A_GPU = ("gpu_memory_utilization",)
_FOR_A_CPU = ("threads", "instruction_set", "activation_bits", "kv_cache_dtype")


@dataclass(frozen=True)
class Placement:
    """The runner that has been chosen for a model, with nothing loaded yet."""

    plan: Callable[[], list[ModelPart]]
    load: Callable[[], LoadedRunner]


def choose_placement(
    source: ModelSource, options: LocalOptions, kind: str, kept: PackedWeights | None = None
) -> Placement:
    """`kept` are the model's weights, if a predecessor on the CPU has loaded them."""
    if source.retrieval:
        if kind == "transformers" or options.tensor_parallel_size > 1:
            raise StartupError("embedding and reranking run in one process, on our own kernels")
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

    wanted = options.device.lower()
    reason = None if wanted == "cpu" else why_no_cuda()
    if reason and wanted == "cuda":
        raise StartupError(f"cannot use CUDA: {reason}")
    # Tokens are drawn by the same kernel as on our own CPU runner.
    sampler = partial(LogitsSampler, choose_isa(options.instruction_set), options.logits_chunk_size)
    device = "cpu" if reason or wanted == "cpu" else "cuda"
    return Placement(
        plan=partial(plan_on_transformers, source, options, device),
        load=partial(load_on_transformers, source, options, device, sampler),
    )


def _place_decoder(
    source: ModelSource, options: LocalOptions, kind: str, kept: PackedWeights | None
) -> Placement:
    loader = _Loader(source.decoder, options, kept)
    device = options.device.lower()
    if device == "auto" and kind in ("cpu", "cuda"):
        device = kind
    if device == "cpu":
        return loader.on_cpu("the CPU was asked for")
    reason = why_no_cuda(options.tensor_parallel_size)
    if not reason and device == "auto" and (names := _only_for_a_cpu(options)):
        return loader.on_cpu(f"{names[0]} is for the CPU", say_why=True)
    if not reason and device == "auto":
        reason = why_not_trusted()
    if not reason:
        return loader.on_gpu()
    if options.cpu_fallback:
        return loader.fall_back(f"CUDA is not available: {reason}")
    if device == "cuda":
        raise StartupError(f"CUDA is not available: {reason}. Use --device cpu or --cpu-fallback")
    return loader.on_cpu(reason, say_why=True)


def _only_for_a_cpu(options: LocalOptions) -> list[str]:
    """With a fallback, the settings of a CPU's kernels are for that."""
    return _changed(
        options, ("kv_cache_dir", "draft_model", *(() if options.cpu_fallback else _FOR_A_CPU))
    )


def _changed(options: LocalOptions, names: tuple[str, ...]) -> list[str]:
    defaults = LocalOptions(options.model)
    return [
        name
        for name in names
        if str(getattr(options, name)).lower() != str(getattr(defaults, name)).lower()
    ]


@dataclass(frozen=True)
class _Loader:
    decoder: Decoder
    options: LocalOptions
    kept: PackedWeights | None

    def on_cpu(self, reason: str, *, say_why: bool = False) -> Placement:
        if say_why:
            log.info("Using the CPU: %s", reason)
        if self.options.dtype.lower() not in ("auto", "bfloat16"):
            raise StartupError(
                f"that dtype is for a GPU, unlike bfloat16, and the CPU is in use: {reason}"
            )
        if names := _changed(self.options, _FOR_A_GPU):
            raise StartupError(f"{names[0]} is for a GPU, and this model runs on the CPU: {reason}")
        from backends.cpu.loading import plan_on_cpu

        plan = partial(plan_on_cpu, self.decoder, self.options, is_kept=self.kept is not None)
        return Placement(plan, partial(self._load_on_cpu, reason))

    def on_gpu(self) -> Placement:
        if not self.options.cpu_fallback and (names := _changed(self.options, _FOR_A_CPU)):
            raise StartupError(f"{names[0]} is for the CPU; use --device cpu or --cpu-fallback")
        try:
            parts = self._plan("cuda", self.options)
        except Exception as error:
            if not self.options.cpu_fallback:
                raise
            return self.fall_back(describe(error))
        return Placement(lambda: parts, self._load_on_gpu)

    def fall_back(self, cause: str) -> Placement:
        plan = partial(self._plan, "cpu", self._stand_ins_options(None))
        return Placement(plan, partial(self._load_fallback, cause))

    def _load_on_cpu(self, reason: str) -> LoadedRunner:
        loaded = self._load("cpu", self.options, self.kept)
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
            return GpuFailover(loaded, self._stand_in if falls_back else None).loaded()
        return_free_memory()
        return self._load_fallback(cause)

    def _load_fallback(self, cause: str) -> LoadedRunner:
        log.warning("Falling back to the CPU: %s", cause)
        try:
            return replace(self._stand_in(None), fallback_reason=cause)
        except Exception as error:
            raise StartupError(both_failed(cause, describe(error))) from error

    def _stand_in(self, running: Sizes | None) -> LoadedRunner:
        return self._load("cpu", self._stand_ins_options(running))

    def _stand_ins_options(self, running: Sizes | None) -> LocalOptions:
        """One CPU process. If a scheduler is already `running`, its limits must still hold."""
        options = replace(self.options, tensor_parallel_size=1, kv_cache_memory=None, dtype="auto")
        if running:
            rows = running.scheduler.max_num_batched_tokens
            options = replace(
                options, max_model_len=running.context_length, max_num_batched_tokens=rows
            )
        return options

    def _plan(self, device: str, options: LocalOptions) -> list[ModelPart]:
        if device == "cpu":
            from backends.cpu.loading import plan_on_cpu

            return plan_on_cpu(self.decoder, options)
        if options.tensor_parallel_size > 1:
            from backends.devices.rank_runner import plan_on_gpu_ranks

            return plan_on_gpu_ranks(self.decoder)
        from backends.cuda.gpu import open_gpu
        from backends.cuda.loading import plan_on_cuda

        return plan_on_cuda(self.decoder, options, open_gpu())

    def _load(
        self, device: str, options: LocalOptions, kept: PackedWeights | None = None
    ) -> LoadedRunner:
        if options.tensor_parallel_size > 1:
            from backends.devices.rank_runner import load_on_ranks

            return load_on_ranks(self.decoder, options, device)
        if device == "cpu":
            from backends.cpu.loading import load_on_cpu

            return load_on_cpu(self.decoder, options, kept=kept)
        from backends.cuda.gpu import open_gpu
        from backends.cuda.loading import load_on_cuda

        return load_on_cuda(self.decoder, options, open_gpu())
