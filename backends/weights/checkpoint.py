"""A model's tensors, by the names that transformers gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.weights.tensors import StoredTensor

# Takes the experts' name, an expert's number and a name such as `up_proj.weight`.
ExpertFinder: TypeAlias = Callable[["Checkpoint", str, int, str], StoredTensor | None]
_GATE = "gate_proj.weight"
_UP = "up_proj.weight"


class Checkpoint:
    """Gives tensors by name, and notes which have not been asked for.

    Each file format has a subclass, which translates the names.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors
        self.unused = dict.fromkeys(tensors)

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        """Return a tensor or, with `index`, that one of a stack. None if there is no such."""
        self.unused.pop(name, None)
        tensor = self.tensors.get(name)
        if tensor is None or index is None:
            return tensor
        if len(tensor.shape) < 2 or index >= tensor.shape[0]:
            return None
        return tensor[index]

    def pass_over(self, name: str) -> None:
        """Count a tensor as used, if there is one. It must have no effect."""
        self.as_stored(name)

    def as_stored(self, name: str) -> StoredTensor | None:
        """Return a tensor in its file's own format, which may be one that no kernel reads."""
        return Checkpoint.get(self, name)

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        """Return the input that each column of a matrix meets, if `get` has reordered them."""
        return None

    def expert(self, experts: str, index: int, name: str) -> StoredTensor | None:
        """Return one expert's tensor, which may be stored alone, in a stack, or fused."""
        if alone := self.get(f"{experts}.{index}.{name}"):
            return alone
        if stacked := self.get(f"{experts}.{name.removesuffix('.weight')}", index):
            return stacked
        if name not in (_GATE, _UP):
            return None
        fused = self.get(f"{experts}.gate_up_proj", index)
        if fused is None:
            return None
        half = fused.shape[0] // 2
        return fused.rows(slice(0, half) if name == _GATE else slice(half, None))

    def stack(
        self, find: ExpertFinder, experts: str, count: int, name: str
    ) -> list[StoredTensor | None]:
        """Return one tensor of each expert, as a family's `find` gives it."""
        return [find(self, experts, index, name) for index in range(count)]

    def rope_divisors(self) -> StoredTensor | None:
        """Return the divisors of the inverse frequencies, which only GGUF files have."""
        return None

    def finish(self) -> None:
        """Check the unused tensors, once a family has asked for all that it needs."""


class RecordingCheckpoint(Checkpoint):
    """Notes the tensors that a family asks a checkpoint for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.tensors)
        self._checkpoint = checkpoint
        self.used: dict[str, StoredTensor] = {}
        self.stacks: dict[str, list[StoredTensor]] = {}

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        tensor = self._checkpoint.get(name, index)
        if tensor:
            self.used[name] = tensor
        return tensor

    def stack(
        self, find: ExpertFinder, experts: str, count: int, name: str
    ) -> list[StoredTensor | None]:
        tensors = self._checkpoint.stack(find, experts, count, name)
        self.stacks[f"{experts}.{name.removesuffix('.weight')}"] = list(filter(None, tensors))
        return tensors
