"""Finds how a family's GGUF files order the rows and columns of its matrices."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.weights.lora.update import Update
from backends.weights.tensors import StoredTensor, computed


@dataclass(frozen=True)
class Order:
    """A reordered matrix has these rows and columns of the original."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]

    def inverse(self) -> Order:
        return Order(np.argsort(self.rows), np.argsort(self.columns))

    def applied(self, update: Update) -> Update:
        left = update.left.rows(self.rows)
        return replace(update, left=left, right=with_columns(update.right, self.columns))


def with_columns(factor: StoredTensor, columns: NDArray[np.integer]) -> StoredTensor:
    return computed(factor.shape, lambda: factor.floats()[:, columns])


class Orders:
    """Learns what a family's `store` or `restore` does, by giving it matrices of indices."""

    def __init__(
        self, reorder: Callable[[Any, str, StoredTensor], StoredTensor], config: Any
    ) -> None:
        self._reorder = partial(reorder, config)
        self._known: dict[tuple[str, tuple[int, int]], Order] = {}

    def of(self, name: str, shape: tuple[int, int]) -> Order:
        # All layers are treated alike.
        key = re.sub(r"\.\d+\.", ".", name), shape
        if key not in self._known:
            self._known[key] = Order(self._along(0, name, shape), self._along(1, name, shape))
        return self._known[key]

    def _along(self, axis: int, name: str, shape: tuple[int, int]) -> NDArray[np.intp]:
        indices = np.indices(shape, np.float32, sparse=True)[axis]
        probe = computed(shape, lambda: np.broadcast_to(indices, shape))
        reordered = self._reorder(name, probe)
        if reordered is probe:
            return np.arange(shape[axis])
        values = reordered.floats()
        return (values[0] if axis else values[:, 0]).astype(np.intp)
