"""Reads a folder of safetensors files, sharded or not."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.weights.checkpoint import Checkpoint
from backends.weights.tensors import Bytes, StoredTensor

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def open_safetensors(folder: Path) -> Checkpoint:
    tensors = {}
    for path in _shards(folder):
        try:
            with safe_open(path, "pt") as shard:
                for name in shard.keys():  # noqa: SIM118 - it is no mapping
                    header = shard.get_slice(name)
                    shape = tuple(header.get_shape())
                    read = partial(_read, path, name)
                    tensors[name] = StoredTensor(header.get_dtype(), shape, read)
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    return Checkpoint(tensors)


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise UnsupportedModelError(f"{folder} has neither {SINGLE} nor {INDEX}")
    try:
        names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise StartupError(f"{folder / INDEX} is malformed: {one_line(error)}") from error
    return [folder / name for name in sorted(names)]


def _read(path: Path, name: str) -> Bytes:
    import torch

    # Opened for each tensor, so that the file's pages are let go together with the array.
    with safe_open(path, "pt") as shard:
        tensor = shard.get_tensor(name)
    rows: Bytes = tensor.reshape(-1, tensor.shape[-1]).view(torch.uint8).numpy()
    return rows
