"""Mistral 3 (Pixtral): a picture keeps its shape, and a token ends each row of its tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from backends.models.encoder import NamedRows
from backends.models.rope import axial_rope
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.processor import (
    CLIP_COLOURS,
    Normaliser,
    axial_angles,
    cut_patches,
    labelled_frames,
    patch_places,
    processor_settings,
    read_filter,
    require_settings,
)
from backends.vision.resizing import resize
from backends.vision.tiles import Clip, Pixels, Tile, Visual
from scheduler.arithmetic import ceil_div

_DEFAULTS = {**CLIP_COLOURS, "size": {"longest_edge": 1024}}
# The processor's own limit is 55 tokens, and the tower's attention is quadratic in the area.
_MOST_TOKENS_ACROSS = {"low": 16, "auto": 32}


class PixtralProcessor:
    """Makes one tile of a picture, which is never scaled up beyond whole tokens."""

    marker_pattern = r"\[IMG\]"

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        vision = config.vision_config
        self.part_types = {"image": "image", "video": "image"}
        self.placeholder_ids = frozenset([config.image_token_id])
        self._patch_size: int = vision.patch_size
        self._merge: int = config.spatial_merge_size
        head_dim = vision.hidden_size // vision.num_attention_heads
        self._rope = axial_rope(vision, head_dim, in_turns=True)
        with processor_settings(source, _DEFAULTS) as settings:
            require_settings(settings)
            self._normalise = Normaliser(settings)
            self._filter = read_filter(settings)
            self._most_size = _most_size(settings["size"])

    def image(self, pixels: Pixels, detail: str) -> Visual:
        edge = self._patch_size * self._merge
        height, width, _ = pixels.shape
        most_height, most_width = self._most_size
        shrinkage = max(height / most_height, width / most_width, 1)
        if detail in _MOST_TOKENS_ACROSS:
            shrinkage = max(shrinkage, max(height, width) / (_MOST_TOKENS_ACROSS[detail] * edge))
        rows = max(1, ceil_div(math.floor(height / shrinkage), edge))
        columns = max(1, ceil_div(math.floor(width / shrinkage), edge))
        resized = resize(pixels, rows * edge, columns * edge, self._filter)
        text = "[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]"
        return Visual(text, [Tile(resized[None], (rows, columns))])

    def video(self, clip: Clip) -> Visual:
        return labelled_frames(self, clip)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        frames = self._normalise(tile.pixels)
        return {
            "patches": cut_patches(frames, tile.grid, self._merge, self._patch_size),
            "angles": axial_angles(self._rope, *patch_places(tile.grid, self._merge)),
        }

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        return Media(features)


def _most_size(size: Mapping[str, Any]) -> tuple[int, int]:
    """Return the greatest height and width that the setting `size` allows."""
    longest = size.get("longest_edge")
    height = int(longest or size["height"])
    width = int(longest or size["width"])
    if min(height, width) < 1:
        raise ValueError(f"size is {size}, which holds no pixel")
    return height, width
