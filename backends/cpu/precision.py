"""How much a model's activations and cache are rounded, from its options."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np

from backends.contract.errors import StartupError
from backends.cpu.arena import address
from backends.cpu.kernels import pairs
from backends.cpu.kernels.formats import FORMATS, WeightFormat
from backends.cpu.kernels.isa import Isa, processor_features
from backends.cpu.kernels.jit import Variant, compile_kernel
from backends.cpu.kernels.vector import ROW_LANES
from backends.models.decoder import Decoder
from backends.models.ops import Attention
from backends.runtime.options import LocalOptions

log = logging.getLogger("tidemill.model")


@dataclass(frozen=True)
class Precision:
    """How far activations and the KV cache are rounded."""

    least_activation_bits: int = 8
    # Whether BF16 weights meet activations that are rounded to bfloat16.
    rounds_floats: bool = False
    # Whether those are multiplied by the processor's bfloat16 instruction.
    has_pair_instruction: bool = False
    cache_bits: int = 16

    def layout(self, stored_format: str) -> WeightFormat:
        """Return how a stored format is laid out at this precision."""
        if stored_format == "BF16" and self.rounds_floats:
            bits = 16 if self.has_pair_instruction else 32
            return replace(FORMATS["BF16"], activation_bits=bits, rounds_floats=True)
        return FORMATS[stored_format].widened(self.least_activation_bits)

    def activation_bits(self, decoder: Decoder) -> int:
        """Return the fewest bits that any matmul's activations have."""
        layouts = map(self.layout, _matrix_formats(decoder))
        return min(16 if layout.rounds_floats else layout.activation_bits for layout in layouts)

    def name(self, decoder: Decoder) -> str:
        """Return the part of the fingerprint that names the rounding."""
        bits = self.activation_bits(decoder)
        name = f"-a{bits}" if bits < 32 else ""
        if self.rounds_floats:
            name += "-abf16"
        if self.cache_bits == 8:
            name += "-kv8"
        return name


def choose_cache_bits(options: LocalOptions) -> int:
    return 8 if options.kv_cache_dtype.lower() == "int8" else 16


def choose_precision(decoder: Decoder, options: LocalOptions, isa: Isa) -> Precision:
    rounds = options.dtype.lower() == "bfloat16"
    formats = _matrix_formats(decoder)
    if rounds and "BF16" not in formats:
        raise StartupError(
            "on a CPU, dtype bfloat16 is for BF16 weights, and this model's are "
            + ", ".join(sorted(formats))
        )
    cache_bits = choose_cache_bits(options)
    for layer in decoder.ops_of_type(Attention):
        if cache_bits == 8 and layer.head_dim % ROW_LANES:
            raise StartupError(
                f"kv_cache_dtype int8 needs heads whose size is a multiple of {ROW_LANES}, "
                f"and this model's is {layer.head_dim}"
            )
    is_paired = rounds and is_instruction_faster(isa) and instruction_agrees(isa)
    return Precision(options.activation_bits, rounds, is_paired, cache_bits)


def _matrix_formats(decoder: Decoder) -> set[str]:
    return {tensor.format for tensor in decoder.tensors if len(tensor.shape) > 1}


def is_instruction_faster(isa: Isa) -> bool:
    """Return whether the bfloat16 instruction beats two multiply-adds. With AMX it does not."""
    features = processor_features()
    return "avx512f" in isa.features and "avx512bf16" in features and "amx-bf16" not in features


def instruction_agrees(isa: Isa) -> bool:
    """Try whether the bfloat16 instruction gives the bits of plain multiply-adds."""
    rng = np.random.default_rng(0)
    shape = (4096, 3, isa.lanes)
    halves = rng.normal(size=(2, *shape)) * 2.0 ** rng.integers(-8, 8, (2, *shape))
    low, high = halves.astype(np.float32).view(np.uint32)
    trials = (low >> 16) | (high & 0xFFFF0000)
    arguments = np.array(pairs.TrialArguments(address(trials), len(trials)), np.int64)
    compile_kernel(pairs.try_instruction, Variant(isa)).ctypes(address(arguments), 0, 1, 0)
    agrees = np.array_equal(trials[:, 0], trials[:, 1])
    if not agrees:
        log.warning(
            "This processor's bfloat16 instruction rounds in another way, so it is not used"
        )
    return agrees
