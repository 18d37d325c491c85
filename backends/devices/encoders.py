"""Chooses what runs an encoder, such as a vision tower."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from backends.contract.memory import ModelPart
from backends.models.encoder import Encoder, EncoderRunner
from backends.runtime.ledger import LEDGER
from backends.runtime.machine import usable_cpus
from backends.runtime.options import LocalOptions


@dataclass(frozen=True)
class EncoderPlacement:
    """The runner that has been chosen for an encoder, with nothing loaded yet."""

    weights: ModelPart
    fingerprint: str
    load: Callable[[], EncoderRunner]


def place_encoder(
    name: str, encoder: Encoder, options: LocalOptions, device: str
) -> EncoderPlacement:
    """Plan an encoder on "cpu" or "cuda". `name` is what the memory plan calls it."""
    if device == "cuda":
        from backends.cuda.encoder import CudaEncoder, cuda_fingerprint, plan_encoder_on_cuda
        from backends.cuda.gpu import open_gpu

        gpu = open_gpu()
        dtype = options.dtype.lower()
        weights = plan_encoder_on_cuda(name, encoder, gpu, dtype)
        fingerprint = cuda_fingerprint(encoder, gpu, dtype)
        return EncoderPlacement(weights, fingerprint, partial(CudaEncoder, encoder, gpu, dtype))

    from backends.cpu.encoder import CpuEncoder, cpu_fingerprint
    from backends.cpu.loading import choose_isa

    weights = ModelPart(name, sum(tensor.nbytes for tensor in encoder.tensors), LEDGER)
    isa = choose_isa(options.instruction_set)
    threads = options.threads or usable_cpus()
    load = partial(CpuEncoder, encoder, isa, threads)
    return EncoderPlacement(weights, cpu_fingerprint(encoder), load)
