"""A GGUF file's tensors under their transformers names."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace

import gguf
import numpy as np

from backends.contract.errors import StartupError
from backends.contract.sizes import format_size
from backends.weights.checkpoint import Checkpoint
from backends.weights.gguf.keys import TensorNames
from backends.weights.gguf.reader import GgufFile, TensorEntry
from backends.weights.tensors import KERNEL_FORMATS, StoredTensor, decode

log = logging.getLogger("tidemill.model")

_ROPE_DIVISORS = gguf.TENSOR_NAMES[gguf.MODEL_TENSOR.ROPE_FREQS] + ".weight"
_WIDENED = "F16"


class GgufCheckpoint(Checkpoint):
    """`restore` takes a tensor with its transformers name, and undoes what converting did to it."""

    def __init__(
        self,
        file: GgufFile,
        names: TensorNames,
        restore: Callable[[str, StoredTensor], StoredTensor],
    ) -> None:
        super().__init__({name: _stored(name, entry) for name, entry in file.tensors.items()})
        self._file, self._names, self._restore = file, names, restore
        self._unused = dict.fromkeys(file.tensors)

    def get(self, name: str) -> StoredTensor | None:
        found = self._use(self._names.in_file(name))
        return self._restore(name, self.tensors[found]) if found else None

    def expert(self, experts: str, index: int, name: str) -> StoredTensor | None:
        """All experts are one tensor."""
        if not (found := self._use(self._names.in_file(f"{experts}.{name}"))):
            return None
        whole = self._file.tensors[found]
        if index >= whole.shape[0]:
            return None
        size = whole.nbytes // whole.shape[0]
        part = replace(
            whole, shape=whole.shape[1:], offset=whole.offset + index * size, nbytes=size
        )
        return _stored(found, part)

    def rope_divisors(self) -> StoredTensor | None:
        return self.tensors[found] if (found := self._use(_ROPE_DIVISORS)) else None

    def finish(self) -> None:
        # The keys do not say everything, so a spare tensor is a part of the model that we lack.
        if name := next(iter(self._unused), None):
            path = self._file.path
            raise StartupError(f"{path} has the tensor {name!r}, which its config has no use for")
        _report_widening(self._file)

    def _use(self, name: str | None) -> str | None:
        self._unused.pop(name or "", None)
        return name if name in self.tensors else None


def _stored(name: str, entry: TensorEntry) -> StoredTensor:
    tensor = StoredTensor(entry.format, entry.shape, entry.read)
    if entry.format in KERNEL_FORMATS:
        return tensor
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.format]]
    try:
        decode(np.zeros((1, block_bytes), np.uint8), entry.format)
    except NotImplementedError:
        raise StartupError(f"{name} has the type {entry.format}, which cannot be decoded") from None
    return tensor.convert(_WIDENED)


def _report_widening(file: GgufFile) -> None:
    if widened := [entry for entry in file.tensors.values() if entry.format not in KERNEL_FORMATS]:
        log.warning(
            "No kernel reads %s, so %d tensors are widened to float16: %s in place of %s",
            ", ".join(sorted({entry.format for entry in widened})),
            len(widened),
            format_size(2 * sum(int(np.prod(entry.shape)) for entry in widened)),
            format_size(sum(entry.nbytes for entry in widened)),
        )
