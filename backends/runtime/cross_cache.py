"""The cache of cross-attention: an encoder's keys and values, written once and then only read.

It is not the scheduler's. A slot is written beside the steps, and outlives the sequences that
attend to it, so neither another try nor a preemption runs the encoder again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from backends.models.encoder import NamedRows


class CrossCache(Protocol):
    slots: int

    def write(self, slot: int, outputs: NamedRows) -> None:
        """Fill a slot from an encoder's outputs. Any thread may do so while steps run."""


@dataclass(frozen=True)
class CrossSource:
    """What a sequence's cross-attention reads."""

    slot: int
    # For some layers, an array of [position, width] into which the runner copies the queries.
    queries: dict[int, NDArray[np.float32]] = field(default_factory=dict)
