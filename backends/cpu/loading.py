"""Sizes a model for this machine's CPUs and memory, and loads it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from backends.contract.errors import StartupError
from backends.contract.fingerprint import fingerprint_of
from backends.contract.memory import ModelPart
from backends.contract.settings import check_choice
from backends.cpu.cross_cache import slot_bytes
from backends.cpu.kernels.isa import Isa, lacks_fma, supported_isas
from backends.cpu.kv_cache import cache_costs
from backends.cpu.packed_weights import PackedWeights
from backends.cpu.precision import DRAFT_PRECISION, Precision, check_cache_bits, choose_precision
from backends.cpu.runner import CpuRunner, cached_layers
from backends.models.decoder import Decoder
from backends.models.ops import CrossAttention, ExpertDispatch
from backends.runtime.draft_graph import DraftGraph
from backends.runtime.group import ALONE, Group
from backends.runtime.ledger import LEDGER
from backends.runtime.loaded import LoadedRunner, rope_form, weight_formats
from backends.runtime.machine import usable_cpus
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import (
    CacheCosts,
    Sizes,
    choose_sizes,
    default_step_tokens,
    for_cross_attention,
    for_whole_prompts,
    longest_paged_window,
    plan_parts,
    require_memory,
    total_bytes,
)
from scheduler.cache.kinds import RECURRENT

# Each expert gets few of a step's rows. In steps of 512, Qwen3-30B-A3B's prompts take a tenth more.
_STEP_TOKENS_WITH_EXPERTS = 1024


def choose_isa(name: str | None) -> Isa:
    """Return the instruction set of this name, or by default the processor's best."""
    supported = {isa.name: isa for isa in supported_isas()}
    check_choice("on this processor, instruction_set", name, tuple(supported))
    return supported[name.lower()] if name else next(iter(supported.values()))


@dataclass(frozen=True)
class _Needs:
    """What a decoder and its draft graph take of memory, and the options as they need them."""

    options: LocalOptions
    precision: Precision
    weight_bytes: int
    draft_bytes: int
    cross_bytes: int
    costs: CacheCosts


def _needs_of(decoder: Decoder, draft: DraftGraph | None, options: LocalOptions) -> _Needs:
    precision = choose_precision(decoder, options)
    check_cache_bits(decoder, precision, "model")
    if draft:
        check_cache_bits(draft.decoder, precision, draft.kind.value)
    crossing = decoder.ops_of_type(CrossAttention)
    if crossing:
        options = for_cross_attention(options, decoder.context_length)
    elif decoder.needs_whole_prompts:
        options = for_whole_prompts(options, decoder.context_length)
    elif decoder.ops_of_type(ExpertDispatch) and options.enable_chunked_prefill:
        rows = options.max_num_batched_tokens or default_step_tokens(
            options, _STEP_TOKENS_WITH_EXPERTS
        )
        options = replace(options, max_num_batched_tokens=rows)
    window = longest_paged_window(options, decoder.context_length)
    return _Needs(
        options,
        precision,
        weight_bytes=precision.weight_bytes(decoder.tensors),
        draft_bytes=DRAFT_PRECISION.weight_bytes(draft.tensors) if draft else 0,
        cross_bytes=options.media.audio_windows * slot_bytes(crossing, precision.cache_bits),
        costs=cache_costs(cached_layers(decoder, draft), window, precision.cache_bits),
    )


def _require_same_rope(decoder: Decoder, sizes: Sizes, draft: DraftGraph) -> None:
    """Refuse a context that is so short of memory that LongRoPE turns otherwise."""
    wanted = replace(sizes, context_length=sizes.wanted_context_length)
    if rope_form(decoder, sizes) != rope_form(decoder, wanted):
        raise StartupError(
            f"beside the {draft.kind.value}, the cache holds only {sizes.context_length} tokens, "
            "which changes this model's replies; raise kv_cache_memory or set max_model_len"
        )


def plan_on_cpu(
    decoder: Decoder,
    options: LocalOptions,
    *,
    draft: DraftGraph | None = None,
    is_kept: bool = False,
) -> list[ModelPart]:
    """Return the memory that the weights and the KV cache will take."""
    needs = _needs_of(decoder, draft, options)
    weights, cache = plan_parts(
        needs.weight_bytes, needs.options, decoder.context_length, needs.costs, LEDGER
    )
    parts = [replace(weights, is_loaded=is_kept), cache]
    if draft:
        parts.append(ModelPart(draft.kind.value, needs.draft_bytes, LEDGER))
    if needs.cross_bytes:
        parts.append(ModelPart("windows (media.audio_windows)", needs.cross_bytes, LEDGER))
    return parts


def load_on_cpu(
    decoder: Decoder,
    options: LocalOptions,
    group: Group = ALONE,
    *,
    draft: DraftGraph | None = None,
    kept: PackedWeights | None = None,
) -> LoadedRunner:
    """Load a decoder. The ranks of a group take equal shares of the memory and the threads."""
    needs = _needs_of(decoder, draft, options)
    options = needs.options
    precision = needs.precision
    costs = needs.costs
    isa = choose_isa(options.instruction_set)
    available = LEDGER.free() // group.size
    if kept:
        available += needs.weight_bytes
    all_weight_bytes = needs.weight_bytes + needs.draft_bytes
    require_memory(all_weight_bytes, available)
    spare = group.least(available - all_weight_bytes - needs.cross_bytes)
    sizes = choose_sizes(options, decoder.context_length, costs, spare)
    if draft:
        _require_same_rope(decoder, sizes, draft)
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
        draft=draft,
        cross_slots=options.media.audio_windows,
    )
    cache_bytes = total_bytes(costs, sizes.scheduler.cache_groups) + needs.cross_bytes
    LEDGER.book(runner, cache_bytes + needs.draft_bytes, runner.untouched_bytes)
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
        drafter=runner.drafter,
        cross_cache=runner.cross_cache,
        details={
            "device": "cpu",
            "instruction_set": isa.name,
            "threads": threads,
            "dtype": formats,
            "activation_bits": precision.activation_bits(decoder),
            "kv_cache_dtype": f"int{precision.cache_bits}",
            "kv_cache_bytes": cache_bytes,
            "state_bytes": costs.get(RECURRENT, 0),
            "weight_bytes": needs.weight_bytes,
            "drafter": draft.kind.value if draft else None,
            "graph_sizes": [],
            "tensor_parallel_size": group.size,
        },
    )
