"""Gives a prediction layer, beside each token, the hidden state of the position before it."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from backends.runtime.sequence_context import SequenceContext
from scheduler.step import Slice

Floats: TypeAlias = NDArray[np.float32]


class HiddenStates:
    """Those are the served model's states. Within a draft, the layer's own stand in for them."""

    def __init__(self, served: Floats, inputs: Floats, outputs: Floats) -> None:
        """These are the two programs' buffers, with a row for each token of a step or a pass."""
        self._served = served
        self._inputs = inputs
        self._outputs = outputs
        # By position, the states from which a sequence's next step or first pass may go on.
        self._of_step: dict[SequenceContext, dict[int, Floats]] = {}
        self._of_pass: dict[SequenceContext, Floats] = {}

    def load_step(self, step: list[Slice]) -> None:
        """Fill the inputs for a step that the served model has just run."""
        self._of_pass.clear()
        row = 0
        for slice_ in step:
            states = self._served[row : row + slice_.end - slice_.start]
            self._inputs[row] = self._before(slice_)
            self._inputs[row + 1 : row + len(states)] = states[:-1]
            row += len(states)
            # Any drafted token may be the first that is rejected.
            positions = range(min(slice_.sample_from, slice_.end - 1), slice_.end)
            self._of_step[slice_.context] = {
                position: states[position - slice_.start].copy() for position in positions
            }

    def load_pass(self, step: list[Slice]) -> None:
        for row, slice_ in enumerate(step):
            self._inputs[row] = self._of_pass.get(slice_.context, self._before(slice_))

    def keep_pass(self, step: list[Slice]) -> None:
        for row, slice_ in enumerate(step):
            self._of_pass[slice_.context] = self._outputs[row].copy()

    def release(self, context: SequenceContext) -> None:
        self._of_step.pop(context, None)
        self._of_pass.pop(context, None)

    def _before(self, slice_: Slice) -> Floats | float:
        """Return the state before a slice: zeros at the start, and after a cached prefix."""
        return self._of_step.get(slice_.context, {}).get(slice_.start - 1, 0.0)
