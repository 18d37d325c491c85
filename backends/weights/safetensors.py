"""Reads a folder of safetensors files, sharded or not, or else of torch's own."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.weights.checkpoint import Checkpoint
from backends.weights.fp8 import SCALE_ENDINGS, dequantised
from backends.weights.open_files import OpenFile, OpenFiles
from backends.weights.pickles import pickled_tensors
from backends.weights.tensors import FP8_FORMATS, FileRows, StoredTensor
from backends.weights.weight_files import LEADING_FILES, is_pickle, weight_files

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
    """The tensors of a folder. Those in FP8 are given with their scales applied."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], fp8_block: Sequence[int] | None
    ) -> None:
        super().__init__(tensors)
        self._fp8_block = fp8_block

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        tensor = super().get(name, index)
        if tensor is None or tensor.format not in FP8_FORMATS:
            return tensor
        return dequantised(name, tensor, self._fp8_scale(name, index), self._fp8_block)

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
    folder: Path, opened: OpenFiles, fp8_block: Sequence[int] | None = None
) -> Checkpoint:
    tensors: dict[str, StoredTensor] = {}
    paths = weight_files(folder)
    if not paths:
        raise UnsupportedModelError(f"{folder} has none of {', '.join(LEADING_FILES)}")
    for path in paths:
        read_tensors = pickled_tensors if is_pickle(path) else tensors_in
        tensors |= read_tensors(opened.at(path))
    return SafetensorsCheckpoint(tensors, fp8_block)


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
