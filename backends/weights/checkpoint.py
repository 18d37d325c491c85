"""A model's tensors, by the names that transformers gives them."""

from __future__ import annotations

from collections.abc import Mapping

from backends.weights.tensors import StoredTensor


class Checkpoint:
    """As safetensors files hold them. Other formats translate."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors

    def get(self, name: str) -> StoredTensor | None:
        return self.tensors.get(name)

    def expert(self, experts: str, index: int, name: str) -> StoredTensor | None:
        return self.get(f"{experts}.{index}.{name}")

    def rope_divisors(self) -> StoredTensor | None:
        return None

    def finish(self) -> None:
        """Called once a family has asked for all that it needs."""
