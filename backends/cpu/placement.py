"""Sizes a model for this machine's CPUs and memory, and loads it."""

from __future__ import annotations

from backends.cpu.kernels.isa import Isa, supported_isas
from backends.cpu.kv_cache import block_bytes
from backends.cpu.runner import CpuRunner
from backends.local.options import LocalOptions, check_choice
from backends.local.placement import Placement, weight_formats
from backends.local.sizing import choose_sizes, require_memory
from backends.models.config import DecoderConfig
from backends.models.decoder import tensors_needed
from backends.models.tensors import Checkpoint
from backends.resources import available_memory, usable_cpus


def choose_isa(name: str | None) -> Isa:
    supported = {isa.name: isa for isa in supported_isas()}
    check_choice("on this processor, instruction_set", name, tuple(supported))
    return supported[name.lower()] if name else next(iter(supported.values()))


def place_on_cpu(config: DecoderConfig, checkpoint: Checkpoint, options: LocalOptions) -> Placement:
    tensors = tensors_needed(config, checkpoint)
    weight_bytes, available = sum(tensor.nbytes for tensor in tensors), available_memory()
    require_memory(weight_bytes, available)
    block = block_bytes(config)
    sizes = choose_sizes(options, config.context_length, block, available - weight_bytes)
    isa, threads = choose_isa(options.instruction_set), options.threads or usable_cpus()
    runner = CpuRunner(
        config,
        checkpoint,
        isa=isa,
        threads=threads,
        blocks=sizes.scheduler.blocks,
        context_length=sizes.context_length,
        max_rows=sizes.scheduler.max_num_batched_tokens,
        logits_chunk_size=options.logits_chunk_size,
    )
    formats = weight_formats(tensors)
    return Placement(
        runner,
        sizes,
        config.vocabulary,
        description=f"cpu ({isa.name}, {threads} threads, {formats})",
        arithmetic=f"cpu-{isa.name}-{formats}-tp1",
        exact=True,
        details={
            "device": "cpu",
            "instruction_set": isa.name,
            "threads": threads,
            "dtype": formats,
            "kv_cache_dtype": "f16",
            "kv_cache_bytes": sizes.scheduler.blocks * block,
            "weight_bytes": weight_bytes,
        },
    )
