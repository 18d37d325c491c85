"""Decides the context length, the number of KV blocks and the step budget."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.runtime.options import LocalOptions
from scheduler.config import SchedulerConfig

log = logging.getLogger("tidemill.model")

BLOCK_SIZE = 16
DEFAULT_STEP_TOKENS = 512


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


def choose_sizes(
    options: LocalOptions, model_context: int, block_bytes: int, spare_bytes: int
) -> Sizes:
    """`spare_bytes` is the memory left once the weights are loaded."""
    context = options.max_model_len or model_context
    if context > model_context:
        raise StartupError(f"max_model_len {context} is beyond the model's {model_context} tokens")
    one_context = -(-context // BLOCK_SIZE) * block_bytes
    kv_bytes = options.kv_cache_bytes
    if kv_bytes is None:
        useful = one_context * max(options.max_num_seqs, 16)
        kv_bytes = min(useful, default_kv_bytes(one_context, spare_bytes))
    elif kv_bytes > spare_bytes:
        raise StartupError(
            f"kv_cache_memory is {format_size(kv_bytes)}, but only "
            f"{format_size(spare_bytes)} is available beside the weights"
        )
    blocks = kv_bytes // block_bytes
    if kv_bytes < one_context:
        shortage = (
            f"a context of {context} tokens needs {format_size(one_context)} of KV cache, "
            f"and there is {format_size(kv_bytes)}"
        )
        if options.max_model_len or not blocks:
            raise StartupError(f"{shortage}; raise kv_cache_memory or lower max_model_len")
        context = blocks * BLOCK_SIZE
        log.warning("The context length is %d: %s", context, shortage)
    return Sizes(context, _scheduler_config(options, context, blocks))


def _scheduler_config(options: LocalOptions, context: int, blocks: int) -> SchedulerConfig:
    chunked = options.enable_chunked_prefill
    default = max(DEFAULT_STEP_TOKENS if chunked else context, options.max_num_seqs)
    budget = options.max_num_batched_tokens or default
    if not chunked and budget < context:
        raise StartupError(
            f"without chunked prefill, max_num_batched_tokens ({budget}) must cover "
            f"the context length ({context})"
        )
    return SchedulerConfig(
        blocks=blocks,
        block_size=BLOCK_SIZE,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=budget,
        max_waiting=options.max_waiting,
        enable_prefix_caching=options.enable_prefix_caching,
        enable_chunked_prefill=chunked,
    )
