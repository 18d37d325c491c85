"""AWQ, GPTQ and compressed-tensors' packed integers, rearranged into GGML's blocks.

In all three, a weight is `scale * (code - zero)`, with a scale and a zero for each group of an
output's inputs. They differ in how they pack those into 32-bit words.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError, UnsupportedModelError
from backends.weights.tensors import Bytes, StoredTensor
from scheduler.arithmetic import ceil_div

# Finds one of a module's tensors, by the end of its name.
Finder: TypeAlias = Callable[[str], StoredTensor | None]
_BLOCK_VALUES = 32
# Where each of eight consecutive outputs lies in one of AWQ's words.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def is_packed(settings: Mapping[str, Any]) -> bool:
    """Tell whether a transformers `quantization_config` describes weights that this file reads."""
    match str(settings.get("quant_method")).lower():
        case "awq":
            version = settings.get("version") or settings.get("format") or "gemm"
            return settings.get("bits", 4) == 4 and str(version).lower() == "gemm"
        case "gptq":
            is_plain = _gptq_format(settings) in ("gptq", "gptq_v2")
            return is_plain and not settings.get("is_marlin_format")
        case "compressed-tensors":
            # Transforms rotate a matrix's inputs or outputs.
            is_plain = not settings.get("transform_config")
            return is_plain and settings.get("format") == "pack-quantized"
    return False


def _gptq_format(settings: Mapping[str, Any]) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


@dataclass(frozen=True)
class IntegerMatrix:
    name: str
    shape: tuple[int, int]
    bits: int
    groups: int
    # These read [output, input], [output, group] and [output, group].
    codes: Callable[[], Bytes]
    scales: Callable[[], NDArray[np.float32]]
    zeros: Callable[[], Bytes] | None
    # Whether every zero is the middle code.
    is_symmetric: bool
    # Each input's group, if they are not in order.
    input_groups: StoredTensor | None = None

    def input_order(self) -> NDArray[np.int32] | None:
        """Return the order that puts the inputs of each group together, unless they lie so."""
        if self.input_groups is None:
            return None
        groups = self.input_groups.read().view(np.int32).ravel()
        order = np.argsort(groups, kind="stable").astype(np.int32)
        inputs = np.arange(self.shape[1])
        if not np.array_equal(groups[order], inputs // (len(inputs) // self.groups)):
            raise UnsupportedModelError(f"the groups of {self.name} differ in size")
        return None if np.array_equal(order, inputs) else order

    def tensor(self) -> StoredTensor:
        """Return the matrix at its own width, with its columns in `input_order`."""
        if self.shape[1] % (self.groups * _BLOCK_VALUES):
            raise UnsupportedModelError(f"the groups of {self.name} are not whole blocks of 32")
        if self.bits == 4:
            return StoredTensor("Q4_0" if self.is_symmetric else "Q4_1", self.shape, self._read)
        if self.bits == 8 and self.is_symmetric:
            return StoredTensor("Q8_0", self.shape, self._read)
        raise UnsupportedModelError(f"{self.name} must have 4 bits, or 8 without a zero point")

    def _read(self) -> Bytes:
        codes = self.codes()
        if (order := self.input_order()) is not None:
            codes = codes[:, order]
        codes = codes.reshape(self.shape[0], -1, _BLOCK_VALUES)
        packed = codes ^ 0x80 if self.bits == 8 else _nibble_pairs(codes)
        factors = np.repeat(self._factors(), codes.shape[1] // self.groups, 1)
        blocks: Bytes = np.concatenate([factors.view(np.uint8), packed], 2)
        return blocks.reshape(self.shape[0], -1)

    def _factors(self) -> NDArray[np.float16]:
        """Return [output, group, its scale and any minimum]."""
        scales = self.scales()
        zeros = self.zeros() if self.zeros else None
        if zeros is not None and not self.is_symmetric:
            return np.stack([scales, -scales * zeros], 2).astype(np.float16, order="C")
        if zeros is not None and (zeros != 1 << self.bits - 1).any():
            raise StartupError(f"{self.name} has zero points, though its config says symmetric")
        return scales[..., None].astype(np.float16, order="C")


def _nibble_pairs(blocks: Bytes) -> Bytes:
    """Pack codes as GGML does: a byte has one from each half of the block."""
    half = _BLOCK_VALUES // 2
    return np.asarray(blocks[..., :half] | blocks[..., half:] << 4)


def packed_modules(tensor_names: Iterable[str]) -> set[str]:
    """Return the modules whose matrices are packed."""
    parts = (name.rpartition(".") for name in tensor_names)
    return {module for module, _, ending in parts if ending in ("weight_packed", "qweight")}


def packed_matrix(name: str, find: Finder, settings: Mapping[str, Any]) -> IntegerMatrix | None:
    """Return a module's matrix, or None if it is not packed."""
    if words := find("weight_packed"):
        return _compressed(name, words, find)
    if words := find("qweight"):
        is_awq = str(settings["quant_method"]).lower() == "awq"
        return _awq(name, words, find) if is_awq else _gptq(name, words, find, settings)
    return None


def _part(name: str, find: Finder, ending: str) -> StoredTensor:
    tensor = find(ending)
    if tensor is None or len(tensor.shape) != 2 or not all(tensor.shape):
        raise StartupError(f"the weights lack the matrix {name}.{ending}")
    return tensor


def _require_words(name: str, tensor: StoredTensor | None, *shape: int) -> None:
    if tensor and (tensor.format, tensor.shape) != ("I32", shape):
        raise StartupError(f"the packed tensors of {name} do not fit each other")


def _numbers(tensor: StoredTensor, bits: int, *, by_columns: bool = False) -> Bytes:
    """Unpack the words of each row, or of each column, low bits first."""
    words = tensor.read().view(np.int32)
    as_bytes = np.ascontiguousarray(words.T if by_columns else words).view(np.uint8)
    if bits == 8:
        return as_bytes
    return np.stack([as_bytes & 15, as_bytes >> 4], 2).reshape(len(as_bytes), -1)


def _awq(name: str, words: StoredTensor, find: Finder) -> IntegerMatrix:
    scales = _part(name, find, "scales")
    zeros = _part(name, find, "qzeros")
    groups, outputs = scales.shape
    inputs = words.shape[0]
    _require_words(name, words, inputs, outputs // 8)
    _require_words(name, zeros, groups, outputs // 8)

    def by_output(tensor: StoredTensor) -> Bytes:
        nibbles = _numbers(tensor, 4).reshape(tensor.shape[0], -1, 8)
        return nibbles[..., _AWQ_NIBBLES].reshape(tensor.shape[0], -1).T

    return IntegerMatrix(
        name,
        (outputs, inputs),
        bits=4,
        groups=groups,
        codes=lambda: by_output(words),
        scales=lambda: scales.floats().T,
        zeros=lambda: by_output(zeros),
        is_symmetric=False,
    )


def _gptq(
    name: str, words: StoredTensor, find: Finder, settings: Mapping[str, Any]
) -> IntegerMatrix:
    scales = _part(name, find, "scales")
    zeros = _part(name, find, "qzeros")
    input_groups = find("g_idx")
    groups, outputs = scales.shape
    # A config may give some layers other widths, which their shapes show.
    bits = max(1, 32 * zeros.shape[1] // outputs)
    inputs = 32 * words.shape[0] // bits
    _require_words(name, words, words.shape[0], outputs)
    _require_words(name, zeros, groups, outputs * bits // 32)
    _require_words(name, input_groups, inputs)
    # The first format stores each zero less one.
    offset = 0 if _gptq_format(settings) == "gptq_v2" else 1
    return IntegerMatrix(
        name,
        (outputs, inputs),
        bits,
        groups,
        codes=lambda: _numbers(words, bits, by_columns=True),
        scales=lambda: scales.floats().T,
        zeros=lambda: np.asarray((_numbers(zeros, bits).T + offset) & (1 << bits) - 1),
        is_symmetric=settings.get("sym", True),
        input_groups=input_groups,
    )


def _compressed(name: str, words: StoredTensor, find: Finder) -> IntegerMatrix:
    scales = _part(name, find, "weight_scale")
    zeros = find("weight_zero_point")
    input_groups = find("weight_g_idx")
    shape = find("weight_shape")
    if shape is None or shape.shape != (2,) or shape.format not in ("I32", "I64"):
        raise StartupError(f"the weights lack the two integers {name}.weight_shape")
    outputs, inputs = shape.read().view("<i4" if shape.format == "I32" else "<i8").ravel().tolist()
    groups = scales.shape[1]
    bits = 32 * words.shape[-1] // max(1, inputs)
    _require_words(name, words, scales.shape[0], inputs * bits // 32)
    _require_words(name, zeros, ceil_div(outputs * bits, 32), groups)
    _require_words(name, input_groups, inputs)
    return IntegerMatrix(
        name,
        (scales.shape[0], inputs),
        bits,
        groups,
        codes=lambda: _numbers(words, bits),
        scales=scales.floats,
        zeros=(lambda: _numbers(zeros, bits, by_columns=True).T[:outputs]) if zeros else None,
        is_symmetric=zeros is None,
        input_groups=input_groups,
    )
