"""A model's tensors, by the names that transformers gives them."""

from __future__ import annotations

from collections.abc import Mapping

from backends.weights.tensors import StoredTensor

_HALVES = ("gate_proj.weight", "up_proj.weight")


class Checkpoint:
    """Each file format translates the names, and notes which tensors have been asked for."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors
        self.unused = dict.fromkeys(tensors)

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        """With `index`, that one of a stack."""
        self.unused.pop(name, None)
        tensor = self.tensors.get(name)
        if tensor is None or index is None:
            return tensor
        return tensor[index] if len(tensor.shape) > 1 and index < tensor.shape[0] else None

    def expert(self, experts: str, index: int, name: str) -> StoredTensor | None:
        """Stored alone, in a stack, or in a stack of gates above their up projections."""
        found = self.get(f"{experts}.{index}.{name}")
        found = found or self.get(f"{experts}.{name.removesuffix('.weight')}", index)
        if found or name not in _HALVES or not (both := self.get(f"{experts}.gate_up_proj", index)):
            return found
        half, first = both.shape[0] // 2, _HALVES.index(name)
        return both.rows(slice(first * half, None if first else half))

    def rope_divisors(self) -> StoredTensor | None:
        return None

    def finish(self) -> None:
        """Called once a family has asked for all that it needs."""
