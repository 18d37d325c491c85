"""Pixels on their way from a decoded file to the vision tower."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# Upright RGB, as [row, column, channel].
Pixels: TypeAlias = NDArray[np.uint8]


@dataclass(frozen=True)
class Clip:
    """The frames sampled from a video. An image is a clip of one frame."""

    frames: list[Pixels]
    # In seconds from the first frame.
    times: list[float]


@dataclass(frozen=True)
class Tile:
    """The resized pixels that the tower encodes in one run."""

    # [frame, row, column, channel]
    pixels: NDArray[np.uint8]
    # The rows and columns of the tokens that it becomes.
    grid: tuple[int, int]
    # Its position on a rope's axis of time, counted from the first tile of its video.
    time: int = 0

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).digest()


@dataclass(frozen=True)
class Visual:
    """An image or a video as the prompt holds it."""

    # Stands for it in the prompt, with a placeholder for each token of its tiles.
    text: str
    tiles: Sequence[Tile]
