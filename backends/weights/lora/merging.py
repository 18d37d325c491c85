"""Gives a checkpoint's tensors with an adapter merged into them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.weights.checkpoint import Checkpoint, ExpertFinder
from backends.weights.lora.adapter import Adapter
from backends.weights.lora.experts import DOWN, GATE_UP, UP, ExpertUpdates
from backends.weights.lora.names import LM_HEAD, is_embedding, plain_name
from backends.weights.lora.update import Update, in_floats
from backends.weights.tensors import StoredTensor

_GATE = "gate_proj"
# Mixtral and LFM2 number an expert's matrices.
_PROJECTIONS = {"w1": _GATE, "w2": DOWN, "w3": UP}


class AdaptedCheckpoint(Checkpoint):
    """A checkpoint with an adapter merged into its tensors."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        super().__init__(base.tensors)
        self.base = base
        self._adapter = adapter
        self._changed = adapter.names
        self._stored = {plain_name(name): name for name in base.tensors}
        self._asked: set[str] = set()

    def get(self, name: str, index: int | None = None) -> StoredTensor | None:
        tensor = self.base.get(name, index)
        plain = plain_name(name)
        if tensor is None and plain == LM_HEAD:
            tensor = self._tied_head()
        if tensor is None:
            return None
        self._asked.add(plain)
        if index is None:
            return self._adapter.applied(plain, tensor)
        if plain in self._adapter.updates or plain in self._adapter.token_rows:
            raise StartupError(f"the adapter has one matrix for {plain}, and its base a stack")
        whole = self._adapter.whole.get(plain)
        return Checkpoint({name: whole}).get(name, index) if whole else tensor

    def stack(
        self, find: ExpertFinder, experts: str, count: int, name: str
    ) -> list[StoredTensor | None]:
        tensors = super().stack(find, experts, count, name)
        changes = self._adapter.experts.get(plain_name(experts))
        projection, _, kind = name.partition(".")
        if changes is None or kind != "weight" or tensors[0] is None:
            return tensors
        projection = _PROJECTIONS.get(projection, projection)
        up_stack = GATE_UP if GATE_UP in changes.stacks else UP
        stack = DOWN if projection == DOWN else up_stack
        if stack not in changes.stacks:
            return tensors
        self._asked.add(f"{changes.name}.{stack}")
        # Only gpt-oss has these biases, and its own layout with them.
        is_gpt_oss = f"{experts}.{GATE_UP}_bias" in self.tensors
        shape = (count, *tensors[0].shape)
        updates = _updates_of(changes, stack, projection, shape, is_gpt_oss)
        return [
            tensor and update.merged(_expert_in_floats(tensor))
            for tensor, update in zip(tensors, updates, strict=True)
        ]

    def pass_over(self, name: str) -> None:
        self.base.pass_over(name)

    def as_stored(self, name: str) -> StoredTensor | None:
        if plain_name(name) in self._changed:
            raise StartupError(f"the adapter changes {name}, which we read only as it is stored")
        return self.base.as_stored(name)

    def input_order(self, name: str) -> NDArray[np.int32] | None:
        return self.base.input_order(name)

    def finish(self) -> None:
        self.base.finish()
        # What the decoder has not asked for is a vision tower's, or has no effect.
        heads = {LM_HEAD} if self._tied_head() else set()
        self._adapter.require(self._asked | self._stored.keys() | heads)

    def _tied_head(self) -> StoredTensor | None:
        """Return the base's embedding, if the adapter has made the head a matrix apart."""
        embedding = min(filter(is_embedding, self._stored), default=None)
        if embedding is None or not self._changed & {embedding, LM_HEAD}:
            return None
        return self.base.get(self._stored[embedding])


def _updates_of(
    changes: ExpertUpdates, stack: str, projection: str, shape: tuple[int, ...], is_gpt_oss: bool
) -> list[Update]:
    """Return the updates of one projection, whose `shape` is [expert, output, input]."""
    count, outputs, inputs = shape
    width, hidden = (inputs, outputs) if projection == DOWN else (outputs, inputs)
    matrices = {GATE_UP: (2 * width, hidden), UP: (width, hidden), DOWN: (hidden, width)}
    if is_gpt_oss:
        matrices = {name: (columns, rows) for name, (rows, columns) in matrices.items()}
    shapes = {name: (count, *matrix) for name, matrix in matrices.items()}
    updates = changes.of(stack, shapes, is_transposed=is_gpt_oss)
    if is_gpt_oss:
        updates = [update.transposed() for update in updates]
    if stack != GATE_UP:
        if projection == _GATE:
            raise StartupError(f"the adapter's {changes.name} have no gate, unlike its base's")
        return updates
    half = 0 if projection == _GATE else 1
    rows = slice(half, None, 2) if is_gpt_oss else slice(half * width, (half + 1) * width)
    return [replace(update, left=update.left.rows(rows)) for update in updates]


def _expert_in_floats(tensor: StoredTensor) -> StoredTensor:
    # gpt-oss is published only in MXFP4, and is trained on just these values.
    return tensor.convert("BF16") if tensor.format == "MXFP4" else in_floats(tensor)
