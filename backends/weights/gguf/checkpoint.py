"""A GGUF file's tensors under their transformers names."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Protocol

import gguf
import numpy as np

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.weights.checkpoint import Checkpoint
from backends.weights.formats import KERNEL_FORMATS
from backends.weights.gguf.reader import GgufFile
from backends.weights.tensors import StoredTensor, decode

log = logging.getLogger("tidemill.model")

_ROPE_DIVISORS = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS] + ".weight"
_WIDENED = "F16"


class NameMap(Protocol):
    def in_file(self, name: str) -> str | None:
        """Return the file's name for one of transformers' tensors."""

    def is_spare(self, in_file: str) -> bool:
        """Tell whether a tensor of the file may stay unused."""


class GgufCheckpoint(Checkpoint):
    """The tensors of a GGUF file.

    `restore` takes a tensor with its transformers name, and undoes what converting did to it.
    """

    def __init__(
        self,
        file: GgufFile,
        names: NameMap,
        restore: Callable[[str, StoredTensor], StoredTensor],
    ) -> None:
        super().__init__(file.tensors)
        self._file = file
        self._names = names
        self._restore = restore
        for name in filter(names.is_spare, file.tensors):
            del self.unused[name]

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        gguf_name = self._in_file(name)
        tensor = super().get(gguf_name, index)
        if tensor is None:
            return None
        return self._restore(name, _readable(gguf_name, tensor))

    def as_stored(self, name: str) -> StoredTensor | None:
        return super().get(self._in_file(name))

    def _in_file(self, name: str) -> str:
        gguf_name = self._names.in_file(name) or ""
        return gguf_name if gguf_name in self.tensors else f"{gguf_name}.weight"

    def rope_divisors(self) -> StoredTensor | None:
        return super().get(_ROPE_DIVISORS)

    def finish(self) -> None:
        # The keys do not say everything, so a spare tensor is a part of the model that we lack.
        if name := next(iter(self.unused), None):
            path = self._file.path
            raise StartupError(f"{path} has the tensor {name!r}, which its config has no use for")
        _report_widening(self._file)


def _readable(name: str, tensor: StoredTensor) -> StoredTensor:
    """Return a tensor in a format that kernels read, widened if need be."""
    if tensor.format in KERNEL_FORMATS:
        return tensor
    _, block_bytes = _block_sizes(tensor)
    try:
        decode(np.zeros((1, block_bytes), np.uint8), tensor.format)
    except NotImplementedError:
        raise StartupError(
            f"{name} has the type {tensor.format}, which cannot be decoded"
        ) from None
    return tensor.convert(_WIDENED)


def _block_sizes(tensor: StoredTensor) -> tuple[int, int]:
    """Return the values and the bytes in a block of any type, also one that no kernel reads."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor.format]]
    return values, size


def _report_widening(file: GgufFile) -> None:
    widened = [tensor for tensor in file.tensors.values() if tensor.format not in KERNEL_FORMATS]
    if not widened:
        return
    stored_bytes = 0
    for tensor in widened:
        block_values, block_bytes = _block_sizes(tensor)
        stored_bytes += math.prod(tensor.shape) // block_values * block_bytes
    log.warning(
        "No kernel reads %s, so %d tensors are widened to float16: %s in place of %s",
        ", ".join(sorted({tensor.format for tensor in widened})),
        len(widened),
        format_size(2 * sum(math.prod(tensor.shape) for tensor in widened)),
        format_size(stored_bytes),
    )
