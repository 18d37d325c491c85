"""Loads a model onto a GPU, and gives the KV cache the memory that a full step leaves."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from backends.contract.errors import StartupError
from backends.contract.fingerprint import fingerprint_of
from backends.contract.memory import GPU_MEMORY, ModelPart
from backends.contract.sizes import format_size
from backends.cuda.gpu import Gpu
from backends.cuda.kv_cache import cache_costs
from backends.cuda.runner import CudaRunner, graph_sizes
from backends.cuda.weights import device_bytes
from backends.models.decoder import Decoder
from backends.models.ops import CrossAttention, NgramEmbed
from backends.runtime.group import ALONE, Group
from backends.runtime.loaded import LoadedRunner, rope_form, weight_formats
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import (
    CacheCosts,
    Sizes,
    choose_sizes,
    default_step_tokens,
    for_cross_attention,
    for_whole_prompts,
    longest_paged_window,
    require_memory,
    total_bytes,
)
from backends.weights.formats import FLOAT_FORMATS
from scheduler.cache.kinds import RECURRENT

STEP_TOKENS = 2048
_PLENTY = 1 << 62
# Python takes about 10 µs for each row of a step, in which a GPU reads this much at 3 TB/s.
_WEIGHT_BYTES_PER_ROW_OF_PYTHON = 30_000_000


def choose_dtype(gpu: Gpu, asked: str, formats: str) -> str:
    """Return the name of the type that matrix products take."""
    if asked == "auto":
        return "float16" if formats.startswith("f16") else gpu.dtypes[0]
    if asked not in gpu.dtypes:
        raise StartupError(f"{gpu.name} cannot compute in {asked}")
    return asked


@dataclass(frozen=True)
class GpuShare:
    """A part of a GPU's memory, as a memory plan sees it."""

    gpu: Gpu
    size: int
    name = GPU_MEMORY

    def free(self) -> int:
        with self.gpu.current():
            return self.gpu.memory()[0]

    def capacity(self) -> int:
        return self.size


def _share_of(gpu: Gpu, options: LocalOptions) -> int:
    return int(gpu.memory()[1] * options.gpu_memory_utilization)


def plan_on_cuda(decoder: Decoder, options: LocalOptions, gpu: Gpu) -> list[ModelPart]:
    """Plan the whole share of the GPU, since a step's needs are only known once it has run."""
    tensors = decoder.tensors
    dtype = getattr(torch, choose_dtype(gpu, options.dtype.lower(), weight_formats(tensors)))
    weight_bytes = sum(device_bytes(tensor, dtype) for tensor in tensors)
    with gpu.current():
        share = GpuShare(gpu, _share_of(gpu, options))
    rest = max(0, share.size - weight_bytes)
    return [
        ModelPart("weights", weight_bytes, share),
        ModelPart("KV cache and steps", rest, share, can_shrink=True),
    ]


def load_on_cuda(
    decoder: Decoder,
    options: LocalOptions,
    gpu: Gpu,
    group: Group = ALONE,
) -> LoadedRunner:
    tensors = decoder.tensors
    formats = weight_formats(tensors)
    dtype_name = choose_dtype(gpu, options.dtype.lower(), formats)
    dtype: torch.dtype = getattr(torch, dtype_name)
    weight_bytes = sum(device_bytes(tensor, dtype) for tensor in tensors)
    if decoder.ops_of_type(CrossAttention):
        options = for_cross_attention(options, decoder.context_length)
    options = _with_step_tokens(options, decoder)
    costs = cache_costs(decoder, longest_paged_window(options, decoder.context_length), dtype)
    with gpu.current():
        runner, sizes, graphs = _load(decoder, options, gpu, group, dtype, weight_bytes, costs)
    # Ranks are told one step at a time, and n-grams are looked up by tokens that the host knows.
    if group.size == 1 and not decoder.ops_of_type(NgramEmbed):
        rows = 1 + weight_bytes // _WEIGHT_BYTES_PER_ROW_OF_PYTHON
        sizes = replace(sizes, scheduler=replace(sizes.scheduler, run_ahead_after=rows))
    quantised = [name for name in formats.split("+") if name.upper() not in FLOAT_FORMATS]
    types = "+".join([*quantised, dtype_name])
    model = "".join(filter(str.isalnum, gpu.name.lower().removeprefix("nvidia")))
    forms = f"{model}-{formats}-{dtype_name}{rope_form(decoder, sizes)}-tp{group.size}"
    return LoadedRunner(
        runner,
        sizes,
        decoder.vocabulary,
        description=f"cuda ({gpu.name}, {types})",
        fingerprint=fingerprint_of("cuda", forms),
        exact=gpu.exact,
        cross_cache=runner.cross_cache,
        details={
            "device": "cuda",
            "device_name": gpu.name,
            "instruction_set": gpu.architecture,
            "dtype": types,
            "kv_cache_dtype": dtype_name,
            "kv_cache_bytes": total_bytes(costs, sizes.scheduler.cache_groups),
            "state_bytes": costs.get(RECURRENT, 0),
            "weight_bytes": weight_bytes,
            "graph_sizes": graphs,
            "tensor_parallel_size": group.size,
        },
    )


def _with_step_tokens(options: LocalOptions, decoder: Decoder) -> LocalOptions:
    if decoder.needs_whole_prompts:
        return for_whole_prompts(options, decoder.context_length, STEP_TOKENS)
    if options.enable_chunked_prefill and not options.max_num_batched_tokens:
        return replace(options, max_num_batched_tokens=default_step_tokens(options, STEP_TOKENS))
    return options


def _load(
    decoder: Decoder,
    options: LocalOptions,
    gpu: Gpu,
    group: Group,
    dtype: torch.dtype,
    weight_bytes: int,
    costs: CacheCosts,
) -> tuple[CudaRunner, Sizes, list[int]]:
    """Load the weights, measure a full step, and allocate the cache and the CUDA graphs."""
    free = gpu.memory()[0]
    allowed = min(free, _share_of(gpu, options))
    require_memory(weight_bytes, allowed)
    # The sizes if memory were plentiful: they bound the buffers, and bad settings fail early.
    roomy = replace(options, kv_cache_memory=None)
    bounds = choose_sizes(roomy, decoder.context_length, costs, _PLENTY)
    rows = bounds.scheduler.max_num_batched_tokens
    graphs = [] if options.enforce_eager else graph_sizes(rows)
    runner = CudaRunner(
        decoder,
        gpu=gpu,
        group=group,
        dtype=dtype,
        bounds=bounds,
        logits_chunk_size=options.logits_chunk_size,
        cross_slots=options.media.audio_windows,
    )
    step_bytes = gpu.profile(runner.compile_kernels, lambda: runner.rehearse(rows))
    # Graphs keep their results, and memory in proportion to the largest one's rows.
    results = 4 * decoder.selection.width * sum(graphs)
    graph_bytes = results + step_bytes * max(graphs, default=0) // rows
    loaded_bytes = free - gpu.memory()[0]
    spare = group.least(allowed - loaded_bytes - step_bytes - graph_bytes)
    one_block = sum(size for kind, size in costs.items() if kind != RECURRENT)
    if spare < one_block:
        raise StartupError(
            f"{format_size(allowed)} of GPU memory leaves no KV cache beside the weights "
            f"({format_size(weight_bytes)}) and a step of {rows} tokens ({format_size(step_bytes)})"
            "; raise gpu_memory_utilization or lower max_num_batched_tokens"
        )
    if options.kv_cache_memory is None:
        # A small model could not use all the blocks that fit.
        usable = total_bytes(costs, bounds.scheduler.cache_groups)
        options = replace(options, kv_cache_memory=min(spare, usable))
    sizes = choose_sizes(options, decoder.context_length, costs, spare)
    runner.allocate(sizes, graphs)
    return runner, sizes, graphs
