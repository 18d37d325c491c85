"""What images and videos add to a prompt's token ids."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Features:
    """The vision tower's results for one tile, which stand in for the tokens at `positions`.

    `values` is contiguous [token, level, width]. Level 0 replaces the embedding, and level k is
    added after decoder layer k - 1.
    """

    positions: Sequence[int]
    values: NDArray[np.float32]
    # Identifies the content to the prefix cache, which sees only placeholder ids.
    digest: bytes


@dataclass(frozen=True)
class Media:
    """The features of all of a prompt's tiles, and what they do to its rotary positions."""

    features: Sequence[Features]
    # The prompt's own rows of the rope table, where its positions have several axes.
    angles: NDArray[np.float32] | None = None
    # Added to the rotary position of each token after the prompt.
    position_offset: int = 0
    # Ranges of positions whose tokens see each other, in the layers that allow it.
    whole_runs: Sequence[range] = ()
    # The token that embeddings look up in place of those that have features, if not their own.
    stand_in: int | None = None

    @property
    def digest(self) -> str:
        return sha256(b"".join(tile.digest for tile in self.features)).hexdigest()
