"""Reads a folder of safetensors files, sharded or not, or else of torch's own."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.weights.checkpoint import Checkpoint
from backends.weights.fp8 import SCALE_ENDINGS, with_scales
from backends.weights.open_files import OpenFile, OpenFiles
from backends.weights.packed_integers import IntegerMatrix, is_packed, packed_matrix
from backends.weights.pickles import pickled_tensors
from backends.weights.tensors import FP8_FORMATS, FileRows, StoredTensor
from backends.weights.weight_files import LEADING_FILES, is_pickle, weight_files, weighted_modules

_LONGEST_HEADER = 100_000_000
# Tables that follow from the config, and scales for activations and keys, which we keep wider.
WITHOUT_EFFECT = (
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
)


class SafetensorsCheckpoint(Checkpoint):
    """The tensors of a folder. Quantised matrices are given in the formats that kernels read."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], quantization: Mapping[str, Any]
    ) -> None:
        super().__init__(tensors)
        self._quantization = quantization

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        if index is None and (integers := self._integer_matrix(name)):
            return integers.tensor()
        tensor = super().get(name, index)
        if tensor is None or tensor.format not in FP8_FORMATS:
            return tensor
        block = self._quantization.get("weight_block_size")
        return with_scales(name, tensor, self._fp8_scale(name, index), block)

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        integers = self._integer_matrix(name)
        return integers.input_order() if integers else None

    def _integer_matrix(self, name: str) -> IntegerMatrix | None:
        module, _, kind = name.rpartition(".")
        if kind != "weight" or not is_packed(self._quantization):
            return None

        def find(ending: str) -> StoredTensor | None:
            return self.as_stored(f"{module}.{ending}")

        integers = packed_matrix(module, find, self._quantization)
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        bias = self.tensors.get(f"{module}.bias")
        if integers and bias and not bias.floats().any():
            self.pass_over(f"{module}.bias")
        return integers

    def _fp8_scale(self, name: str, index: int | None) -> StoredTensor | None:
        for ending in SCALE_ENDINGS:
            scale = super().get(name + ending)
            if scale is None:
                continue
            if index is None or math.prod(scale.shape) <= 1:
                return scale
            if len(scale.shape) == 1:
                return scale.rows(slice(index, index + 1))
            return scale[index]
        return None

    def finish(self) -> None:
        """Refuse an unused tensor within a layer that runs: it is a part of it that we lack.

        Whole modules may be unused, such as a vision tower or layers that draft tokens.
        """
        running = {_module(name) for name in self.tensors if name not in self.unused}
        for name in self.unused:
            if _module(name) in running and not name.endswith(WITHOUT_EFFECT):
                raise StartupError(
                    f"the weights have the tensor {name}, which their config has no use for"
                )


def _module(name: str) -> str:
    layer = re.match(r".*?\blayers\.\d+\.", name)
    return layer[0] if layer else name.rpartition(".")[0]


def open_safetensors(
    folder: Path, opened: OpenFiles, quantization: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open a model's tensors. Those of a sentence-transformers module have its folder's name."""
    tensors = _tensors_of(folder, opened)
    if not tensors:
        raise UnsupportedModelError(f"{folder} has none of {', '.join(LEADING_FILES)}")
    for module in weighted_modules(folder):
        own = _tensors_of(folder / module, opened)
        tensors |= {f"{module}.{name}": tensor for name, tensor in own.items()}
    return SafetensorsCheckpoint(tensors, quantization or {})


def _tensors_of(folder: Path, opened: OpenFiles) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        read_tensors = pickled_tensors if is_pickle(path) else tensors_in
        tensors |= read_tensors(opened.at(path))
    return tensors


def tensors_in(file: OpenFile) -> dict[str, StoredTensor]:
    """Return a file's tensors. The safetensors library would map it, and open it anew."""
    try:
        length = int.from_bytes(file.read(0, min(8, file.size)).tobytes(), "little")
        data_start = 8 + length
        if data_start > file.size or length > _LONGEST_HEADER:
            raise ValueError("it is truncated, or no safetensors file")
        header = dict(json.loads(file.read(8, length).tobytes()))
        header.pop("__metadata__", None)
        _check_layout(header, file.size - data_start)
        return {name: _tensor(file, data_start, header[name]) for name in sorted(header)}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise StartupError(f"cannot read {file.path}: {one_line(error)[:200]}") from error


def _check_layout(header: Mapping[str, Any], size: int) -> None:
    """Check that the tensors fill `size` bytes, one after another."""
    filled = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (start, end, *entry["shape"])):
            raise ValueError(f"the shape or the place of {name} is not valid")
        # A type's name has its width, as in BF16 and F8_E4M3. BOOL takes a byte.
        width = re.search(r"\d+", entry["dtype"])
        bits = int(width[0]) if width else 8
        if start != filled or 8 * (end - start) != bits * math.prod(entry["shape"]):
            raise ValueError(f"the place of {name} does not fit its shape or its neighbours")
        filled = end
    if filled != size:
        raise ValueError(f"it has {size} bytes of tensors, and its header describes {filled}")


def _tensor(file: OpenFile, data_start: int, entry: Mapping[str, Any]) -> StoredTensor:
    start, end = entry["data_offsets"]
    shape = tuple(entry["shape"])
    return StoredTensor(
        entry["dtype"], shape, FileRows.of(file, data_start + start, end - start, shape)
    )
