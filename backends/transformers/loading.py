"""Sizes and loads a model with transformers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from backends.contract.errors import StartupError
from backends.contract.memory import GPU_MEMORY, Memory, ModelPart
from backends.models.source import ModelSource
from backends.runtime.ledger import LEDGER
from backends.runtime.loaded import LoadedRunner
from backends.runtime.machine import usable_cpus
from backends.runtime.options import DTYPES, LocalOptions
from backends.runtime.sizing import (
    CacheCosts,
    choose_sizes,
    plan_parts,
    require_memory,
    total_bytes,
)
from backends.transformers.runner import Sampler, TransformersRunner
from backends.transformers.weights import build, load_weights
from scheduler.cache.kinds import PAGED
from scheduler.config import BLOCK_SIZE

# For recurrent models, which name no context length.
_DEFAULT_CONTEXT = 4096


class _GpuMemory:
    name = GPU_MEMORY

    def free(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def capacity(self) -> int:
        return torch.cuda.mem_get_info()[1]


@dataclass(frozen=True)
class _Outline:
    """What the config alone tells of a model."""

    model_class: type[Any]
    dtype_name: str
    weight_bytes: int
    context: int
    costs: CacheCosts
    memory: Memory


def _outline(source: ModelSource, options: LocalOptions, device: str) -> _Outline:
    if source.path.is_file() or options.quantization or options.tensor_parallel_size > 1:
        raise StartupError(
            "the transformers backend has no GGUF, quantization or tensor parallelism"
        )
    if options.cpu_fallback or options.kv_cache_dtype.lower() != "auto":
        raise StartupError("the transformers backend has no cpu_fallback or kv_cache_dtype")
    text = source.config.get_text_config()
    dtype_name = _dtype_name(source.config, options, device)
    value_bytes = getattr(torch, dtype_name).itemsize
    trusted = options.trust_remote_code
    with torch.device("meta"):
        empty = build(AutoModelForCausalLM.from_config, source.config, trust_remote_code=trusted)
    model_context = getattr(text, "max_position_embeddings", None)
    return _Outline(
        model_class=type(empty),
        dtype_name=dtype_name,
        weight_bytes=sum(weight.numel() for weight in empty.parameters()) * value_bytes,
        context=model_context or options.max_model_len or _DEFAULT_CONTEXT,
        costs={PAGED: BLOCK_SIZE * _cached_values_per_token(text) * value_bytes},
        memory=LEDGER if device == "cpu" else _GpuMemory(),
    )


def plan_on_transformers(
    source: ModelSource, options: LocalOptions, device: str
) -> list[ModelPart]:
    outline = _outline(source, options, device)
    return plan_parts(outline.weight_bytes, options, outline.context, outline.costs, outline.memory)


def load_on_transformers(
    source: ModelSource, options: LocalOptions, device: str, make_sampler: Callable[[int], Sampler]
) -> LoadedRunner:
    outline = _outline(source, options, device)
    text = source.config.get_text_config()
    weight_bytes = outline.weight_bytes
    dtype_name = outline.dtype_name
    available = outline.memory.free()
    require_memory(weight_bytes, available)
    # Caches are per sequence, so none is shared.
    unshared = replace(options, enable_prefix_caching=False)
    sizes = choose_sizes(unshared, outline.context, outline.costs, available - weight_bytes)
    threads = options.threads or usable_cpus()
    torch.set_num_threads(threads)
    dtype = getattr(torch, dtype_name)
    model = load_weights(source, outline.model_class, dtype, options.trust_remote_code).to(device)
    runner = TransformersRunner(model, text.vocab_size, make_sampler)
    if device == "cpu":
        cache_bytes = total_bytes(outline.costs, sizes.scheduler.cache_groups)
        LEDGER.book(runner, weight_bytes + cache_bytes, lambda: cache_bytes)
    return LoadedRunner(
        runner,
        sizes,
        text.vocab_size,
        description=f"transformers ({device}, {dtype_name}), slower than our own kernels",
        fingerprint=f"tidemill-transformers-{device}-{dtype_name}",
        exact=False,
        details={"device": device, "dtype": dtype_name, "threads": threads},
    )


def _dtype_name(config: Any, options: LocalOptions, device: str) -> str:
    asked = options.dtype.lower()
    if asked != "auto":
        return asked
    if device != "cpu":
        return "bfloat16"
    stored = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    return stored if stored in DTYPES else "float32"


def _cached_values_per_token(config: Any) -> int:
    """Estimate a token's cached values from above, as if no layer had a window."""
    layers = range(config.num_hidden_layers)
    return sum(_cached_values_of_layer(config.per_layer_config[index]) for index in layers)


def _cached_values_of_layer(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * kv_heads * head_dim)
