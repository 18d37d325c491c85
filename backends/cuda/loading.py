"""Loads a model onto a GPU, and gives the KV cache the memory that a full step leaves."""

from __future__ import annotations

from dataclasses import replace

import torch

from backends.contract.errors import StartupError
from backends.contract.fingerprint import fingerprint_of
from backends.contract.sizes import format_size
from backends.cuda.coverage import widened
from backends.cuda.gpu import Gpu
from backends.cuda.paged_attention import block_bytes
from backends.cuda.runner import CudaRunner, graph_sizes
from backends.cuda.weights import FLOAT_FORMATS, device_bytes
from backends.models.decoder import Decoder
from backends.runtime.group import ALONE, Group
from backends.runtime.ledger import make_room
from backends.runtime.loaded import LoadedRunner, rope_form, weight_formats
from backends.runtime.options import LocalOptions
from backends.runtime.sizing import BLOCK_SIZE, CacheCosts, Sizes, choose_sizes, require_memory

STEP_TOKENS = 2048


def choose_dtype(gpu: Gpu, asked: str, formats: str) -> str:
    if asked == "auto":
        return "float16" if formats.startswith("f16") else gpu.dtypes[0]
    if asked not in gpu.dtypes:
        raise StartupError(f"{gpu.name} cannot compute in {asked}")
    return asked


def load_on_cuda(
    decoder: Decoder,
    options: LocalOptions,
    gpu: Gpu,
    group: Group = ALONE,
) -> LoadedRunner:
    decoder = widened(decoder)
    tensors = decoder.tensors
    formats = weight_formats(tensors)
    dtype_name = choose_dtype(gpu, options.dtype.lower(), formats)
    dtype: torch.dtype = getattr(torch, dtype_name)
    weight_bytes = sum(device_bytes(tensor, dtype) for tensor in tensors)
    with gpu.current():
        runner, sizes, graphs = _load(decoder, options, gpu, group, dtype, weight_bytes)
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
        details={
            "device": "cuda",
            "device_name": gpu.name,
            "instruction_set": gpu.architecture,
            "dtype": types,
            "kv_cache_dtype": dtype_name,
            "kv_cache_bytes": sizes.scheduler.blocks * block_bytes(decoder, dtype),
            "weight_bytes": weight_bytes,
            "graph_sizes": graphs,
            "tensor_parallel_size": group.size,
        },
    )


def _load(
    decoder: Decoder,
    options: LocalOptions,
    gpu: Gpu,
    group: Group,
    dtype: torch.dtype,
    weight_bytes: int,
) -> tuple[CudaRunner, Sizes, list[int]]:
    share = int(gpu.memory()[1] * options.gpu_memory_utilization)
    if weight_bytes < share:
        make_room(lambda: gpu.memory()[0] >= share)
    allowed = min(free := gpu.memory()[0], share)
    block = block_bytes(decoder, dtype)
    require_memory(weight_bytes, allowed)
    if options.enable_chunked_prefill and not options.max_num_batched_tokens:
        options = replace(options, max_num_batched_tokens=max(STEP_TOKENS, options.max_num_seqs))
    context = options.max_model_len or decoder.context_length
    # The sizes if memory were plentiful: they bound the buffers, and bad settings fail early.
    one_context = -(-context // BLOCK_SIZE) * block
    roomy = replace(options, kv_cache_memory=one_context)
    upper = choose_sizes(roomy, decoder.context_length, CacheCosts(block), one_context)
    rows = upper.scheduler.max_num_batched_tokens
    graphs = [] if options.enforce_eager else graph_sizes(min(options.max_num_seqs, rows))
    runner = CudaRunner(
        decoder,
        gpu=gpu,
        group=group,
        dtype=dtype,
        context_length=context,
        max_rows=rows,
        max_slices=min(options.max_num_seqs, rows),
        logits_chunk_size=options.logits_chunk_size,
    )
    step_bytes = gpu.profile(runner.compile_kernels, lambda: runner.rehearse(rows))
    # Graphs keep memory of their own, in proportion to the largest one's rows.
    graph_bytes = step_bytes * max(graphs, default=0) // rows
    spare = group.least(allowed - (free - gpu.memory()[0]) - step_bytes - graph_bytes - block)
    if spare < block:
        raise StartupError(
            f"{format_size(allowed)} of GPU memory leaves no KV cache beside the weights "
            f"({format_size(weight_bytes)}) and a step of {rows} tokens ({format_size(step_bytes)})"
            "; raise gpu_memory_utilization or lower max_num_batched_tokens"
        )
    if options.kv_cache_memory is None:
        # A small model could not use all the blocks that fit.
        useful = one_context * max(options.max_num_seqs, 16)
        options = replace(options, kv_cache_memory=min(spare, useful))
    sizes = choose_sizes(options, decoder.context_length, CacheCosts(block), spare)
    runner.allocate(sizes.scheduler.blocks, graphs)
    return runner, sizes, graphs
