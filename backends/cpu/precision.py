"""How much a model's activations and cache are rounded, from its options."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from backends.contract.errors import StartupError
from backends.cpu.kernels.formats import FORMATS, QUANT_BLOCK, WeightFormat
from backends.cpu.kernels.vector import ROW_LANES
from backends.models.decoder import Decoder
from backends.models.ops import Attention
from backends.runtime.options import LocalOptions
from backends.weights.formats import FLOAT_FORMATS
from backends.weights.tensors import StoredTensor

# The weights that a matmul needs, for its inputs to be of a dtype.
_FORMATS_FOR_DTYPE = {"bfloat16": ("BF16",), "float32": FLOAT_FORMATS}


@dataclass(frozen=True)
class Precision:
    """How far activations and the KV cache are rounded."""

    least_activation_bits: int = 8
    cache_bits: int = 16
    # Whether weights in 16-bit floats are held as float32, and not as integers.
    widens_floats: bool = False

    def layout(self, stored_format: str) -> WeightFormat:
        """Return how a stored format is laid out at this precision."""
        if self.widens_floats and stored_format in (*FLOAT_FORMATS, "FP8"):
            return FORMATS["F32"]
        return _widened(stored_format, self.least_activation_bits)

    def converted(self, tensor: StoredTensor) -> StoredTensor:
        """Return a matrix in the format that it is packed from."""
        target = self.layout(tensor.format).name
        return tensor if target == tensor.format else tensor.convert(target)

    def weight_bytes(self, tensors: Iterable[StoredTensor]) -> int:
        """Return about how much memory these weights take once they are packed."""
        return sum(map(self._packed_bytes, tensors))

    def _packed_bytes(self, tensor: StoredTensor) -> int:
        if len(tensor.shape) == 1:
            return tensor.nbytes
        return self.layout(tensor.format).column_bytes(math.prod(tensor.shape) // QUANT_BLOCK)

    def activation_bits(self, decoder: Decoder) -> int:
        """Return the fewest bits that any matmul's activations have."""
        return min(self.layout(name).activation_bits for name in _matrix_formats(decoder))

    def name(self, decoder: Decoder) -> str:
        """Return the part of the fingerprint that names the rounding."""
        bits = self.activation_bits(decoder)
        name = f"-a{bits}" if bits < 32 else ""
        if self.widens_floats:
            name += "-f32"
        if self.cache_bits == 8:
            name += "-kv8"
        return name


@functools.cache
def _widened(stored_format: str, bits: int) -> WeightFormat:
    return FORMATS[stored_format].widened(bits)


# No reply depends on how a draft is rounded, so the options do not apply.
DRAFT_PRECISION = Precision()


def choose_precision(decoder: Decoder, options: LocalOptions) -> Precision:
    formats = _matrix_formats(decoder)
    dtype = options.dtype.lower()
    if dtype in _FORMATS_FOR_DTYPE and formats.isdisjoint(_FORMATS_FOR_DTYPE[dtype]):
        raise StartupError(
            f"on a CPU, dtype {dtype} is for {' or '.join(_FORMATS_FOR_DTYPE[dtype])} weights, "
            f"and this model's are {', '.join(sorted(formats))}"
        )
    cache_bits = 8 if options.kv_cache_dtype.lower() == "int8" else 16
    return Precision(options.activation_bits, cache_bits, widens_floats=dtype == "float32")


def check_cache_bits(decoder: Decoder, precision: Precision, owner: str) -> None:
    for layer in decoder.ops_of_type(Attention):
        if precision.cache_bits == 8 and layer.latent_dim:
            raise StartupError(f"kv_cache_dtype int8 is not for the {owner}'s latent attention")
        if precision.cache_bits == 8 and layer.head_dim % ROW_LANES:
            raise StartupError(
                f"kv_cache_dtype int8 needs heads whose size is a multiple of {ROW_LANES}, "
                f"and the {owner}'s is {layer.head_dim}"
            )


def _matrix_formats(decoder: Decoder) -> set[str]:
    return {tensor.format for tensor in decoder.tensors if len(tensor.shape) > 1}
