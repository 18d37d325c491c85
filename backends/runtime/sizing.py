"""Decides the context length, the size of each cache group, and the token budget of a step."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from backends.contract.errors import StartupError
from backends.contract.memory import Memory, ModelPart
from backends.contract.sizes import format_size
from backends.runtime.options import LocalOptions
from scheduler.arithmetic import ceil_div
from scheduler.cache.kinds import PAGED, RECURRENT, CacheKind, Paged, Recurrent, Windowed
from scheduler.config import BLOCK_SIZE, SchedulerConfig

log = logging.getLogger("tidemill.model")

DEFAULT_STEP_TOKENS = 512
_WHOLE_PROMPTS_STEP_TOKENS = 1024
# A sequence's own slot, and the snapshot that it resumes from.
_LEAST_STATES = 2
_USEFUL_STATES = 1024
# The most whole contexts that a cache holds by default, unless more sequences may run.
_USEFUL_CONTEXTS = 16

# The bytes of one block or slot in each cache group.
CacheCosts: TypeAlias = Mapping[CacheKind, int]


@dataclass(frozen=True)
class Sizes:
    context_length: int
    scheduler: SchedulerConfig
    # `max_model_len`, or else the model's own. Only a lack of memory makes the context shorter.
    wanted_context_length: int


@dataclass(frozen=True)
class _OneContext:
    """What one sequence needs of the cache to reach the whole context length."""

    items: dict[CacheKind, int]
    # The paged group grows with the length. Windows and states do not.
    paged_bytes: int
    fixed_bytes: int

    @property
    def cache_bytes(self) -> int:
        """The size of a cache that holds it, given that the fixed groups may get a quarter."""
        if not self.fixed_bytes:
            return self.paged_bytes
        return self.paged_bytes + max(self.fixed_bytes, self.paged_bytes // 3)


def total_bytes(costs: CacheCosts, items: Mapping[CacheKind, int]) -> int:
    """Return the bytes of a cache with these counts of blocks or slots."""
    return sum(costs[kind] * count for kind, count in items.items())


def require_memory(weight_bytes: int, available: int) -> None:
    if weight_bytes >= available:
        raise StartupError(
            f"the model does not fit: its weights need {format_size(weight_bytes)}, "
            f"and {format_size(available)} of memory is available"
        )


def for_whole_prompts(
    options: LocalOptions, model_context: int, step_tokens: int = _WHOLE_PROMPTS_STEP_TOKENS
) -> LocalOptions:
    """Return the options for a model that must see each prompt in one step, such as an encoder."""
    context = options.max_model_len or model_context
    return replace(
        options,
        enable_chunked_prefill=False,
        enable_prefix_caching=False,
        max_num_batched_tokens=options.max_num_batched_tokens or max(context, step_tokens),
    )


def for_cross_attention(options: LocalOptions, model_context: int) -> LocalOptions:
    """Return the options for a decoder whose every sequence attends to a window of sound."""
    return replace(
        options,
        # Equal tokens have other keys for another sound.
        enable_prefix_caching=False,
        # A context that a lack of memory had shortened would change the text.
        max_model_len=options.max_model_len or model_context,
        max_num_seqs=min(options.max_num_seqs, options.media.audio_windows),
    )


def default_step_tokens(options: LocalOptions, usual: int) -> int:
    """Return a step's usual size, or what a picture needs beside a token of every sequence."""
    return max(usual, options.max_num_seqs + options.longest_run)


def longest_paged_window(options: LocalOptions, model_context: int) -> int:
    """Return the longest sliding window for which a cache group of its own saves memory."""
    context = options.max_model_len or model_context
    return context - _step_tokens(options, context) - 2 * BLOCK_SIZE


def plan_parts(
    weight_bytes: int, options: LocalOptions, model_context: int, costs: CacheCosts, memory: Memory
) -> list[ModelPart]:
    """List a decoder's weights, and the room with which its cache holds a whole context."""
    needs = _one_context(options, options.max_model_len or model_context, costs)
    # A cache takes at most three quarters of the spare memory.
    cache_bytes = options.kv_cache_bytes or ceil_div(needs.cache_bytes * 4, 3)
    return [
        ModelPart("weights", weight_bytes, memory),
        ModelPart("KV cache", cache_bytes, memory, can_shrink=options.kv_cache_memory is None),
    ]


def choose_sizes(
    options: LocalOptions, model_context: int, costs: CacheCosts, spare_bytes: int
) -> Sizes:
    """Size the cache within `spare_bytes`, the memory that is left beside the weights."""
    context = options.max_model_len or model_context
    if context > model_context:
        raise StartupError(f"max_model_len {context} is beyond the model's {model_context} tokens")
    needs = _one_context(options, context, costs)
    cache_bytes = _cache_bytes(options, needs, spare_bytes)

    items = _size_fixed_groups(options, costs, needs, cache_bytes)
    paged_bytes = cache_bytes - total_bytes(costs, items)
    if costs[PAGED]:
        items[PAGED] = paged_bytes // costs[PAGED]
    else:
        # Every layer slides, so these blocks are only the prefix cache's record of what came first.
        window_blocks = sum(items[kind] for kind in _windowed(costs))
        items[PAGED] = window_blocks + 8 * needs.items[PAGED]

    if paged_bytes < needs.paged_bytes:
        shortage = (
            f"a context of {context} tokens needs "
            f"{format_size(needs.paged_bytes + needs.fixed_bytes)} of KV cache, "
            f"and there is {format_size(cache_bytes)}"
        )
        has_no_block = paged_bytes < max(costs[PAGED], 1)
        if options.max_model_len or has_no_block:
            raise StartupError(f"{shortage}; raise kv_cache_memory or lower max_model_len")
        context = items[PAGED] * BLOCK_SIZE
        log.warning("The context length is %d: %s", context, shortage)

    max_num_seqs = options.max_num_seqs
    if RECURRENT in items:
        # A quarter of the slots is left to snapshots.
        max_num_seqs = min(max_num_seqs, items[RECURRENT] - items[RECURRENT] // 4)
    config = SchedulerConfig(
        cache_groups={kind: items[kind] for kind in costs},
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=_checked_step_tokens(options, context),
        max_waiting=options.max_waiting,
        enable_prefix_caching=options.enable_prefix_caching,
        enable_chunked_prefill=options.enable_chunked_prefill,
    )
    return Sizes(context, config, wanted_context_length=options.max_model_len or model_context)


def _one_context(options: LocalOptions, context: int, costs: CacheCosts) -> _OneContext:
    items: dict[CacheKind, int] = {}
    for kind in costs:
        match kind:
            case Paged():
                items[kind] = ceil_div(context, BLOCK_SIZE)
            case Windowed():
                items[kind] = kind.most_blocks(_step_tokens(options, context), BLOCK_SIZE)
            case Recurrent():
                items[kind] = _LEAST_STATES
    paged_bytes = items[PAGED] * costs[PAGED]
    return _OneContext(items, paged_bytes, fixed_bytes=total_bytes(costs, items) - paged_bytes)


def _cache_bytes(options: LocalOptions, needs: _OneContext, spare_bytes: int) -> int:
    """Return the size of the whole cache: the one that was asked for, or a default."""
    asked = options.kv_cache_bytes
    if asked is None:
        # A quarter of the spare memory, or up to three quarters if one context needs that.
        # What it had before a reload is known to leave enough to the rest of the process.
        most = max(spare_bytes * 3 // 4, min(options.earlier_cache_bytes, spare_bytes))
        allowed = max(spare_bytes // 4, min(needs.cache_bytes, most))
        useful = needs.cache_bytes * max(options.max_num_seqs, _USEFUL_CONTEXTS)
        return min(allowed, useful)
    if asked > spare_bytes:
        raise StartupError(
            f"kv_cache_memory is {format_size(asked)}, but only "
            f"{format_size(spare_bytes)} is available beside the weights"
        )
    return asked


def _size_fixed_groups(
    options: LocalOptions, costs: CacheCosts, needs: _OneContext, cache_bytes: int
) -> dict[CacheKind, int]:
    """Size the windowed and recurrent groups. Each gets at least what one sequence needs."""
    # Together they get half of the cache, or less if a whole context needs more than the rest.
    budget = cache_bytes
    if costs[PAGED]:
        budget = min(cache_bytes // 2, cache_bytes - needs.paged_bytes)
    # States are worth a quarter even at the cost of some context, unless its length was asked for.
    if RECURRENT in costs and not options.max_model_len:
        budget = max(budget, cache_bytes // 4)

    windowed = _windowed(costs)
    items: dict[CacheKind, int] = {}
    if RECURRENT in costs:
        least_window_bytes = sum(needs.items[kind] * costs[kind] for kind in windowed)
        even_share = (budget - least_window_bytes) // (1 + len(windowed))
        useful = max(_USEFUL_STATES, 2 * options.max_num_seqs)
        items[RECURRENT] = max(_LEAST_STATES, min(even_share // costs[RECURRENT], useful))
    for kind in windowed:
        fitting = (budget - total_bytes(costs, items)) // costs[kind]
        # A block of a window is of no use without the paged block of the same positions.
        useful = cache_bytes // (costs[PAGED] + costs[kind])
        items[kind] = max(needs.items[kind], min(fitting, useful))
    return items


def _windowed(costs: CacheCosts) -> list[Windowed]:
    return [kind for kind in costs if isinstance(kind, Windowed)]


def _step_tokens(options: LocalOptions, context: int) -> int:
    if options.max_num_batched_tokens:
        return options.max_num_batched_tokens
    default = DEFAULT_STEP_TOKENS if options.enable_chunked_prefill else context
    return default_step_tokens(options, default)


def _checked_step_tokens(options: LocalOptions, context: int) -> int:
    step_tokens = _step_tokens(options, context)
    if step_tokens < context and not options.enable_chunked_prefill:
        raise StartupError(
            f"without chunked prefill, max_num_batched_tokens ({step_tokens}) must cover "
            f"the context length ({context})"
        )
    return step_tokens
