"""Takes tensors from a caller's memory: torch's, on any device, or NumPy's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future
from hashlib import sha256
from typing import Any, TypeAlias

import numpy as np

from backends.contract.errors import StartupError
from backends.weights.tensors import Bytes, StoredTensor

# As `state_dict` or `named_parameters` gives them.
NamedTensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]

_FORMATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class _LentRows:
    """A caller's bytes, until they are given back."""

    def __init__(self, rows: Bytes) -> None:
        self.rows: Bytes | None = rows

    def __call__(self) -> Bytes:
        assert self.rows is not None, "a lent tensor was read after its load"
        return self.rows


class LentTensors:
    """Tensors that their owner will change as soon as the call that took them returns."""

    def __init__(self, named: NamedTensors) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._lent: list[_LentRows] = []
        for name, value in _pairs(named):
            stored_format, rows = _as_rows(name, value)
            self._lent.append(_LentRows(rows))
            tensor = StoredTensor(stored_format, tuple(value.shape), self._lent[-1])
            self.tensors[_unwrapped(name)] = tensor

    def copy(self) -> None:
        """Copy the bytes, for a model that reads them again after it has loaded."""
        for lent in self._lent:
            lent.rows = lent().copy()
        self._lent.clear()

    def close(self) -> None:
        """Let go of the bytes that have not been copied."""
        for lent in self._lent:
            lent.rows = None

    def hashes(self, pool: Executor) -> list[Future[bytes]]:
        return [pool.submit(_hash, name, self.tensors[name]) for name in sorted(self.tensors)]


def _hash(name: str, tensor: StoredTensor) -> bytes:
    digest = sha256(f"{name} {tensor.format} {tensor.shape}".encode())
    digest.update(tensor.read().data)
    return digest.digest()


def _pairs(named: NamedTensors) -> list[tuple[str, Any]]:
    try:
        pairs = list(dict(named).items())
    except (TypeError, ValueError) as error:
        raise StartupError("give a path, or tensors with their names") from error
    if not pairs:
        raise StartupError("there are no tensors")
    return pairs


def _unwrapped(name: str) -> str:
    """Return a name without what `torch.compile` and `DistributedDataParallel` add to it."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _as_rows(name: str, value: Any) -> tuple[str, Bytes]:
    """Return a tensor's format and its rows, uncopied if they lie in main memory and in order."""
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    if not isinstance(name, str) or dtype not in _FORMATS:
        raise StartupError(f"{name!r:.100} is {dtype}, and must be one of {', '.join(_FORMATS)}")
    if 0 in value.shape or getattr(value, "is_meta", False):
        raise StartupError(f"{name!r:.100} holds no values; gather a sharded or offloaded model")
    if not isinstance(value, np.ndarray):
        import torch

        # NumPy has no bfloat16.
        value = (
            value.detach().cpu().contiguous().view(value.shape or (1,)).view(torch.uint8).numpy()
        )
    rows = np.ascontiguousarray(value).view(np.uint8)
    return _FORMATS[dtype], rows.reshape(-1, rows.shape[-1])
