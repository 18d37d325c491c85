"""Gives a checkpoint's tensors with an adapter merged into them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from backends.weights.checkpoint import Checkpoint
from backends.weights.lora.adapter import Adapter
from backends.weights.lora.names import EMBEDDING, LM_HEAD, plain_name
from backends.weights.tensors import StoredTensor


class AdaptedCheckpoint(Checkpoint):
    """A checkpoint with an adapter merged into its tensors."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        super().__init__(base.tensors)
        self._base = base
        self._adapter = adapter
        self._stored = {plain_name(name): name for name in base.tensors}
        self._asked: set[str] = set()

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        tensor = self._base.get(name, index)
        plain = plain_name(name)
        if index is not None:
            return tensor
        if tensor is None and plain == LM_HEAD and self._adapter.names & {EMBEDDING, LM_HEAD}:
            # The base ties the two, and the adapter has trained them apart.
            tensor = self._base.get(self._stored.get(EMBEDDING, name))
        if tensor is None:
            return None
        self._asked.add(plain)
        return self._adapter.applied(plain, tensor)

    def as_stored(self, name: str) -> StoredTensor | None:
        return self._base.as_stored(name)

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        return self._base.input_order(name)

    def finish(self) -> None:
        self._base.finish()
        # What the decoder has not asked for is a vision tower's, or has no effect.
        self._adapter.require(self._asked | self._stored.keys())
