"""Sizes a model for this machine's CPUs and memory, and loads it."""

from __future__ import annotations

from dataclasses import replace

from backends.contract.fingerprint import fingerprint_of
from backends.contract.memory import ModelPart
from backends.contract.settings import check_choice
from backends.cpu.kernels.isa import Isa, lacks_fma, supported_isas
from backends.cpu.kv_cache import cache_costs
from backends.cpu.packed_weights import PackedWeights
from backends.cpu.precision import Precision, choose_precision
from backends.cpu.runner import CpuRunner
from backends.models.decoder import Decoder
from backends.runtime.group import ALONE, Group
from backends.runtime.ledger import LEDGER
from backends.runtime.loaded import LoadedRunner, rope_form, weight_formats
from backends.runtime.machine import usable_cpus
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import (
    CacheCosts,
    choose_sizes,
    for_whole_prompts,
    longest_paged_window,
    plan_parts,
    require_memory,
    total_bytes,
)
from scheduler.cache.kinds import RECURRENT


def choose_isa(name: str | None) -> Isa:
    """Return the instruction set of this name, or by default the processor's best."""
    supported = {isa.name: isa for isa in supported_isas()}
    check_choice("on this processor, instruction_set", name, tuple(supported))
    return supported[name.lower()] if name else next(iter(supported.values()))


def plan_on_cpu(
    decoder: Decoder, options: LocalOptions, *, pages_windows: bool = True, is_kept: bool = False
) -> list[ModelPart]:
    """Return the memory that the weights and the KV cache will take."""
    precision = choose_precision(decoder, options)
    weight_bytes = precision.weight_bytes(decoder)
    options, costs = _fit_options(decoder, options, precision, pages_windows=pages_windows)
    weights, cache = plan_parts(weight_bytes, options, decoder.context_length, costs, LEDGER)
    return [replace(weights, is_loaded=is_kept), cache]


def _fit_options(
    decoder: Decoder, options: LocalOptions, precision: Precision, *, pages_windows: bool
) -> tuple[LocalOptions, CacheCosts]:
    """Return the options as this decoder needs them, and what its cache then costs."""
    if decoder.needs_whole_prompts:
        options = for_whole_prompts(options, decoder.context_length)
    window = longest_paged_window(options, decoder.context_length) if pages_windows else 0
    return options, cache_costs(decoder, window, precision.cache_bits)


def load_on_cpu(
    decoder: Decoder,
    options: LocalOptions,
    group: Group = ALONE,
    *,
    pages_windows: bool = True,
    kept: PackedWeights | None = None,
) -> LoadedRunner:
    """Load a decoder. The ranks of a group take equal shares of the memory and the threads."""
    precision = choose_precision(decoder, options)
    weight_bytes = precision.weight_bytes(decoder)
    options, costs = _fit_options(decoder, options, precision, pages_windows=pages_windows)
    isa = choose_isa(options.instruction_set)
    available = LEDGER.free() // group.size
    if kept:
        available += weight_bytes
    require_memory(weight_bytes, available)
    spare = group.least(available - weight_bytes)
    sizes = choose_sizes(options, decoder.context_length, costs, spare)
    threads = max(1, (options.threads or usable_cpus()) // group.size)
    runner = CpuRunner(
        decoder,
        isa=isa,
        precision=precision,
        threads=threads,
        sizes=sizes,
        logits_chunk_size=options.logits_chunk_size,
        group=group,
        kept=kept,
    )
    LEDGER.book(runner, total_bytes(costs, sizes.scheduler.cache_groups), runner.untouched_bytes)
    formats = weight_formats(decoder.tensors)
    rounding = precision.name(decoder) + rope_form(decoder, sizes)
    if lacks_fma():
        rounding += "-nofma"
    return LoadedRunner(
        runner,
        sizes,
        decoder.vocabulary,
        description=f"cpu ({isa.name}, {threads} threads, {formats})",
        fingerprint=fingerprint_of("cpu", f"{formats}{rounding}-tp{group.size}"),
        exact=True,
        regions=runner.regions,
        details={
            "device": "cpu",
            "instruction_set": isa.name,
            "threads": threads,
            "dtype": formats,
            "activation_bits": precision.activation_bits(decoder),
            "kv_cache_dtype": f"int{precision.cache_bits}",
            "kv_cache_bytes": total_bytes(costs, sizes.scheduler.cache_groups),
            "state_bytes": costs.get(RECURRENT, 0),
            "weight_bytes": weight_bytes,
            "graph_sizes": [],
            "tensor_parallel_size": group.size,
        },
    )
