"""Reads an adapter that llama.cpp's converter has written."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from backends.contract.errors import StartupError
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.gguf.reader import GgufFile, read_gguf
from backends.weights.lora.update import Update
from backends.weights.open_files import OpenFiles
from backends.weights.tensors import StoredTensor

# The last two only describe it.
_KNOWN_KEYS = ("type", "lora.alpha", "lora.task_name", "lora.prompt_prefix")


@dataclass(frozen=True)
class GgufAdapter:
    path: Path
    architecture: str
    # By the names of the base's GGUF tensors, and in the order of their rows and columns.
    updates: dict[str, Update]


def read_gguf_adapter(path: Path, opened: OpenFiles) -> GgufAdapter:
    file = read_gguf(path, opened)
    _check_keys(file)
    pairs = defaultdict[str, dict[str, StoredTensor]](dict)
    for name, tensor in file.tensors.items():
        matrix, _, factor = name.rpartition(".")
        if factor not in ("lora_a", "lora_b"):
            raise StartupError(f"{path} has the tensor {name}, which is no factor of a matrix")
        if tensor.format not in KERNEL_FORMATS:
            raise StartupError(f"{path} has {name} as {tensor.format}, which is not supported")
        pairs[matrix][factor] = tensor
    alpha = file.optional("adapter.lora.alpha", float)
    updates = {matrix: _update(matrix, pair, alpha) for matrix, pair in pairs.items()}
    return GgufAdapter(path, file.required("general.architecture", str), updates)


def _check_keys(file: GgufFile) -> None:
    if file.metadata.get("adapter.type") != "lora":
        raise StartupError(f"{file.path} is no LoRA adapter")
    for key, value in file.metadata.items():
        section, _, name = key.partition(".")
        if section == "adapter" and value and name not in _KNOWN_KEYS:
            raise StartupError(f"{file.path} sets {key}, which is not supported")


def _update(matrix: str, pair: dict[str, StoredTensor], alpha: float | None) -> Update:
    down = pair.get("lora_a")
    up = pair.get("lora_b")
    if not (down and up and len(down.shape) == 2 and up.shape[1:] == down.shape[:1]):
        raise StartupError(f"the adapter's factors of {matrix} are not those of one linear layer")
    # As in llama.cpp, a file without an alpha is not scaled.
    scale = alpha / down.shape[0] if alpha else 1.0
    return Update(up, down, scale, None)
