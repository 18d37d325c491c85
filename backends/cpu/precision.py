"""How much a model's activations and cache are rounded, from its options."""

from __future__ import annotations

from dataclasses import dataclass

from backends.contract.errors import StartupError
from backends.cpu.kernels.formats import FORMATS, WeightFormat
from backends.cpu.kernels.vector import ROW_LANES
from backends.models.decoder import Decoder
from backends.models.ops import Attention
from backends.runtime.options import LocalOptions


@dataclass(frozen=True)
class Precision:
    """How far activations and the KV cache are rounded."""

    least_activation_bits: int = 8
    cache_bits: int = 16

    def layout(self, stored_format: str) -> WeightFormat:
        """Return how a stored format is laid out at this precision."""
        return FORMATS[stored_format].widened(self.least_activation_bits)

    def activation_bits(self, decoder: Decoder) -> int:
        """Return the fewest bits that any matmul's activations have."""
        return min(self.layout(name).activation_bits for name in _matrix_formats(decoder))

    def name(self, decoder: Decoder) -> str:
        """Return the part of the fingerprint that names the rounding."""
        bits = self.activation_bits(decoder)
        name = f"-a{bits}" if bits < 32 else ""
        if self.cache_bits == 8:
            name += "-kv8"
        return name


def choose_cache_bits(options: LocalOptions) -> int:
    return 8 if options.kv_cache_dtype.lower() == "int8" else 16


def choose_precision(decoder: Decoder, options: LocalOptions) -> Precision:
    formats = _matrix_formats(decoder)
    if options.dtype.lower() == "bfloat16" and "BF16" not in formats:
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
    return Precision(options.activation_bits, cache_bits)


def _matrix_formats(decoder: Decoder) -> set[str]:
    return {tensor.format for tensor in decoder.tensors if len(tensor.shape) > 1}
