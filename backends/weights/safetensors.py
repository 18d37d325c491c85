"""Reads a folder of safetensors files, sharded or not."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.weights.checkpoint import Checkpoint
from backends.weights.fp8 import SCALE_ENDINGS, dequantised
from backends.weights.tensors import FP8_FORMATS, StoredTensor, mapped_rows

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
# Tables that follow from the config, and scales for activations and keys, which we keep wider.
WITHOUT_EFFECT = (
    *("inv_freq", "cos_cached", "sin_cached"),
    *("input_scale", "input_scale_ub", "activation_scale", "output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)


class SafetensorsCheckpoint(Checkpoint):
    def __init__(
        self, tensors: Mapping[str, StoredTensor], fp8_block: Sequence[int] | None
    ) -> None:
        super().__init__(tensors)
        self._fp8_block = fp8_block

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        tensor = super().get(name, index)
        if tensor is None or tensor.format not in FP8_FORMATS:
            return tensor
        scale = next(filter(None, map(super().get, (name + end for end in SCALE_ENDINGS))), None)
        if index is not None and scale and math.prod(scale.shape) > 1:
            scale = scale[index] if len(scale.shape) > 1 else scale.rows(slice(index, index + 1))
        return dequantised(name, tensor, scale, self._fp8_block)

    def finish(self) -> None:
        """Whole modules may be spare, such as a vision tower or layers that draft tokens. A spare
        tensor within a layer that runs is a part of it that we lack."""
        running = {_module(name) for name in self.tensors if name not in self.unused}
        for name in self.unused:
            if _module(name) in running and not name.endswith(WITHOUT_EFFECT):
                raise StartupError(
                    f"the weights have the tensor {name}, which their config has no use for"
                )


def _module(name: str) -> str:
    layer = re.match(r".*?\blayers\.\d+\.", name)
    return layer[0] if layer else name.rpartition(".")[0]


def open_safetensors(folder: Path, fp8_block: Sequence[int] | None = None) -> Checkpoint:
    tensors: dict[str, StoredTensor] = {}
    for path in shards(folder):
        tensors |= tensors_in(path)
    return SafetensorsCheckpoint(tensors, fp8_block)


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    try:
        # The library checks the header, but would need torch to give the bytes of a bfloat16.
        with safe_open(path, "numpy") as shard, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            names, first = shard.keys(), file.tell()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error

    def tensor(entry: dict[str, Any]) -> StoredTensor:
        (start, end), shape = entry["data_offsets"], tuple(entry["shape"])
        read = partial(mapped_rows, path, first + start, end - start, shape)
        return StoredTensor(entry["dtype"], shape, read)

    return {name: tensor(header[name]) for name in names}


def shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise UnsupportedModelError(f"{folder} has neither {SINGLE} nor {INDEX}")
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise StartupError(f"{folder / INDEX} is malformed: {one_line(error)}") from error
    return [folder / name for name in sorted(names)]
