"""What each family of vision models supplies."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from backends.contract.errors import StartupError, one_line
from backends.vision.features import Features, Media
from backends.weights.checkpoint import Checkpoint

if TYPE_CHECKING:
    from PIL.Image import Image

    from backends.vision.video import Clip


@dataclass(frozen=True)
class Tile:
    """What the tower encodes in one pass. `pixels` is [frame, channel, row, column]."""

    pixels: NDArray[np.uint8]
    # The rows and columns of the tokens that it becomes.
    grid: tuple[int, int]

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).digest()


@dataclass(frozen=True)
class Visual:
    """An image or a video: `text` stands for it in the prompt, with a run of placeholder
    tokens for each tile."""

    text: str
    tiles: Sequence[Tile]


class Encoder(Protocol):
    # The names of the tower's tensors begin with one of these.
    weight_prefixes: tuple[str, ...]
    # For "image" and "video", the type of content part that the chat template knows.
    part_types: dict[str, str]
    # Matches what the template writes for one such part.
    slot_pattern: str
    placeholder_ids: frozenset[int]
    tower: torch.nn.Module

    def image(self, image: Image, detail: str) -> Visual: ...

    def video(self, clip: Clip) -> Visual: ...

    def encode(self, tile: Tile) -> torch.Tensor:
        """[token, level, width]."""

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media: ...


def load_weights(module: torch.nn.Module, checkpoint: Checkpoint, prefix: str) -> None:
    """In float32: on most CPUs torch's bfloat16 is several times slower."""
    module.float().eval().requires_grad_(False)
    for name, weight in module.state_dict().items():
        stored = checkpoint.get(prefix + name)
        if stored is None or stored.shape != weight.shape:
            shape = tuple(weight.shape)
            raise StartupError(f"the weights lack a tensor {prefix}{name} of the shape {shape}")
        weight.copy_(torch.from_numpy(stored.floats()))


def load_processor(kind: Any, folder: object) -> Any:
    try:
        return kind.from_pretrained(folder)
    except Exception as error:
        cause = one_line(error)[:300]
        raise StartupError(f"cannot load the image processor in {folder}: {cause}") from error


def normalised(tile: Tile, processor: Any) -> torch.Tensor:
    scaled = torch.from_numpy(tile.pixels * np.float64(processor.rescale_factor)).float()
    mean, spread = torch.tensor(processor.image_mean), torch.tensor(processor.image_std)
    return ((scaled - mean.view(-1, 1, 1)) / spread.view(-1, 1, 1)).contiguous()
