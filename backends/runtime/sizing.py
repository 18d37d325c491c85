"""Decides the context length, the number of KV blocks and state slots, and the step budget."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from backends.contract.errors import StartupError
from backends.contract.memory import Memory, ModelPart
from backends.contract.sizes import format_size
from backends.runtime.options import LocalOptions
from scheduler.config import SchedulerConfig, window_span

log = logging.getLogger("tidemill.model")

BLOCK_SIZE = 16
DEFAULT_STEP_TOKENS = 512
_WHOLE_PROMPTS_STEP = 1024
# A sequence's own slot, and the snapshot that it resumes from.
_LEAST_STATES = 2
_USEFUL_STATES = 1024


@dataclass(frozen=True)
class CacheCosts:
    """Bytes of a block, of a block for the layers with a `window`, and of a recurrent state."""

    block: int
    window: int = 0
    window_block: int = 0
    state: int = 0

    def total(self, config: SchedulerConfig) -> int:
        beside = config.window_blocks * self.window_block + config.states * self.state
        return config.blocks * self.block + beside


@dataclass(frozen=True)
class Sizes:
    context_length: int
    scheduler: SchedulerConfig


def require_memory(weight_bytes: int, available: int) -> None:
    if weight_bytes >= available:
        raise StartupError(
            f"the model does not fit: its weights need {format_size(weight_bytes)}, "
            f"and {format_size(available)} of memory is available"
        )


def default_kv_bytes(one_context: int, spare: int) -> int:
    """A quarter of the spare memory, or up to three quarters if one context needs that."""
    return max(spare // 4, min(one_context, spare * 3 // 4))


def for_whole_prompts(
    options: LocalOptions, model_context: int, step_tokens: int = _WHOLE_PROMPTS_STEP
) -> LocalOptions:
    """Such a model can neither go on with a prompt in a later step, nor reuse another's start."""
    context = options.max_model_len or model_context
    return replace(
        options,
        enable_chunked_prefill=False,
        enable_prefix_caching=False,
        max_num_batched_tokens=options.max_num_batched_tokens or max(context, step_tokens),
    )


def longest_paged_window(options: LocalOptions, model_context: int) -> int:
    """Blocks of its own would save a longer window nothing."""
    context = options.max_model_len or model_context
    return context - _step_tokens(options, context) - 2 * BLOCK_SIZE


def choose_sizes(
    options: LocalOptions, model_context: int, costs: CacheCosts, spare_bytes: int
) -> Sizes:
    """`spare_bytes` is the memory left once the weights are loaded."""
    context = options.max_model_len or model_context
    if context > model_context:
        raise StartupError(f"max_model_len {context} is beyond the model's {model_context} tokens")
    length, (span, growing, fixed) = -(-context // BLOCK_SIZE), _needs(options, context, costs)
    kv_bytes = _cache_bytes(options, _one_context(growing, fixed), spare_bytes)
    window_blocks, states = _beside_blocks(options, costs, kv_bytes, growing, span)
    left = kv_bytes - window_blocks * costs.window_block - states * costs.state
    # If every layer slides, these blocks are only the prefix cache's record of what came before.
    blocks = left // costs.block if costs.block else window_blocks + 8 * length
    if left < growing:
        shortage = (
            f"a context of {context} tokens needs {format_size(growing + fixed)} of KV cache, "
            f"and there is {format_size(kv_bytes)}"
        )
        if options.max_model_len or left < max(costs.block, 1):
            raise StartupError(f"{shortage}; raise kv_cache_memory or lower max_model_len")
        context = blocks * BLOCK_SIZE
        log.warning("The context length is %d: %s", context, shortage)
    config = SchedulerConfig(
        blocks=blocks,
        block_size=BLOCK_SIZE,
        # A quarter of the slots is left to snapshots.
        max_num_seqs=min(options.max_num_seqs, states - states // 4 or options.max_num_seqs),
        max_num_batched_tokens=_checked_step_tokens(options, context),
        max_waiting=options.max_waiting,
        enable_prefix_caching=options.enable_prefix_caching,
        enable_chunked_prefill=options.enable_chunked_prefill,
        window=costs.window,
        window_blocks=window_blocks,
        states=states,
    )
    return Sizes(context, config)


def plan_parts(
    weight_bytes: int, options: LocalOptions, model_context: int, costs: CacheCosts, memory: Memory
) -> list[ModelPart]:
    """List a decoder's weights, and the room with which its cache holds a whole context."""
    cache_bytes = _wanted_spare(options, model_context, costs)
    return [
        ModelPart("weights", weight_bytes, memory),
        ModelPart("KV cache", cache_bytes, memory, can_shrink=options.kv_cache_memory is None),
    ]


def _wanted_spare(options: LocalOptions, model_context: int, costs: CacheCosts) -> int:
    """The least memory beside the weights with which `choose_sizes` gives the whole context."""
    _, growing, fixed = _needs(options, options.max_model_len or model_context, costs)
    return options.kv_cache_bytes or -(-_one_context(growing, fixed) * 4 // 3)


def _needs(options: LocalOptions, context: int, costs: CacheCosts) -> tuple[int, int, int]:
    """One sequence's window blocks, the bytes that grow with its length, and the other bytes."""
    span = window_span(costs.window, _step_tokens(options, context), BLOCK_SIZE)
    growing = -(-context // BLOCK_SIZE) * costs.block
    return span, growing, span * costs.window_block + _LEAST_STATES * costs.state


def _one_context(growing: int, fixed: int) -> int:
    return growing + max(fixed, growing // 3) if fixed else growing


def _cache_bytes(options: LocalOptions, one_context: int, spare_bytes: int) -> int:
    if (kv_bytes := options.kv_cache_bytes) is None:
        useful = one_context * max(options.max_num_seqs, 16)
        return min(useful, default_kv_bytes(one_context, spare_bytes))
    if kv_bytes > spare_bytes:
        raise StartupError(
            f"kv_cache_memory is {format_size(kv_bytes)}, but only "
            f"{format_size(spare_bytes)} is available beside the weights"
        )
    return kv_bytes


def _beside_blocks(
    options: LocalOptions, costs: CacheCosts, kv_bytes: int, growing: int, span: int
) -> tuple[int, int]:
    """Window blocks and states get up to half of the cache, or what a whole context leaves.
    Unless that length was asked for, states get a quarter even at the cost of some of it."""
    share = min(kv_bytes // 2, kv_bytes - growing) if costs.block else kv_bytes
    if not options.max_model_len and costs.state:
        share = max(share, kv_bytes // 4)
    states = window_blocks = 0
    if costs.state:
        for_states = (share - span * costs.window_block) // (2 if costs.window else 1)
        useful = max(_USEFUL_STATES, 2 * options.max_num_seqs)
        states = max(_LEAST_STATES, min(for_states // costs.state, useful))
    if costs.window:
        as_many = kv_bytes // (costs.block + costs.window_block)
        fitting = (share - states * costs.state) // costs.window_block
        window_blocks = max(span, min(fitting, as_many))
    return window_blocks, states


def _step_tokens(options: LocalOptions, context: int) -> int:
    default = DEFAULT_STEP_TOKENS if options.enable_chunked_prefill else context
    return options.max_num_batched_tokens or max(default, options.max_num_seqs)


def _checked_step_tokens(options: LocalOptions, context: int) -> int:
    if (budget := _step_tokens(options, context)) < context and not options.enable_chunked_prefill:
        raise StartupError(
            f"without chunked prefill, max_num_batched_tokens ({budget}) must cover "
            f"the context length ({context})"
        )
    return budget
