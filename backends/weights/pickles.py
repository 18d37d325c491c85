"""Finds the tensors in a file that `torch.save` wrote, without running any code in it."""

from __future__ import annotations

import zipfile
from typing import Any

from backends.contract.errors import StartupError, UnsupportedModelError, one_line
from backends.weights.open_files import OpenFile
from backends.weights.tensors import FileRows, StoredTensor

_FORMATS = {"torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}


def pickled_tensors(file: OpenFile) -> dict[str, StoredTensor]:
    """Return a file's tensors, unread. The others that it may hold are transformers' to load."""
    import torch

    if not zipfile.is_zipfile(file.path):
        raise UnsupportedModelError(f"{file.path} is not in the format of torch 1.6 and later")
    try:
        # On this device nothing is read, and each storage notes where it lies in the file.
        state = dict(torch.load(file.path, map_location="meta", weights_only=True))
    except Exception as error:
        cause = "it is damaged, or holds more than weights"
        raise StartupError(f"cannot read {file.path}: {cause}: {one_line(error)[:200]}") from error
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    return {name: _stored(file, name, tensor) for name, tensor in tensors.items()}


def _stored(file: OpenFile, name: str, tensor: Any) -> StoredTensor:
    size = tensor.element_size()
    start = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * size
    if not tensor.is_contiguous():
        raise UnsupportedModelError(f"{name} is not stored row by row")
    shape = tuple(tensor.shape)
    rows = FileRows.of(file, start, tensor.numel() * size, shape)
    return StoredTensor(_FORMATS.get(str(tensor.dtype), str(tensor.dtype)), shape, rows)
