"""What Qwen's processors share: pictures keep their shape, and tokens have three positions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import RequestError
from backends.models.encoder import NamedRows
from backends.models.ops import Attention
from backends.models.rope import axial_rope, rope_sections
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.processor import (
    CLIP_COLOURS,
    Normaliser,
    axial_angles,
    cut_patches,
    patch_places,
    processor_settings,
    read_filter,
)
from backends.vision.resizing import resize
from backends.vision.tiles import Clip, Pixels, Tile, Visual

DEFAULTS = {**CLIP_COLOURS, "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}}
# The processor's own limit is 16,384 tokens, and the tower's attention is quadratic in them.
_MOST_TOKENS = {"low": 256, "auto": 1024}
_MOST_ASPECT_RATIO = 200


class QwenVlProcessor(ABC):
    """Makes one tile of an image, and one of every two frames of a video."""

    marker_pattern = r"<\|image_pad\|>|<\|vision_start\|><\|video_pad\|><\|vision_end\|>"

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        vision = config.vision_config
        self.part_types = {"image": "image", "video": "video"}
        self.placeholder_ids = frozenset([config.image_token_id, config.video_token_id])
        with processor_settings(source, DEFAULTS) as settings:
            self._normalise = Normaliser(settings)
            self._filter = read_filter(settings)
            self._image_pixels = pixel_bounds(settings)
        self._patch_size: int = vision.patch_size
        self._merge: int = vision.spatial_merge_size
        self._token_edge = self._patch_size * self._merge
        self._frames_per_tile: int = vision.temporal_patch_size
        self._tower_rope = axial_rope(vision, vision.hidden_size // vision.num_heads)
        decoder_rope = source.decoder.ops_of_type(Attention)[0].rope
        assert decoder_rope is not None
        self._decoder_rope = decoder_rope
        assert source.vision is not None
        sections = rope_sections(source.config.text_config, source.vision.usual_sections)
        self._decoder_axes = self._axes_of(sections, len(decoder_rope.inverse_frequencies))

    @abstractmethod
    def _axes_of(self, sections: Sequence[int], pairs: int) -> NDArray[np.intp]:
        """Return whether time (0), row (1) or column (2) turns each pair of a decoder's head."""

    def image(self, pixels: Pixels, detail: str) -> Visual:
        tile = self._tile([pixels], self._grid(pixels, *self._image_pixels, detail))
        return Visual("<|image_pad|>" * tile.tokens, [tile])

    def tower_inputs(self, tile: Tile) -> NamedRows:
        frames = self._normalise(tile.pixels)
        # An image stands for all the frames of its tile.
        frames = np.broadcast_to(frames, (self._frames_per_tile, *frames.shape[1:]))
        return {
            "patches": cut_patches(frames, tile.grid, self._merge, self._patch_size),
            "angles": axial_angles(self._tower_rope, *patch_places(tile.grid, self._merge)),
        }

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        """Give each token a time, a row and a column. For text, the three are equal."""
        positions = np.tile(np.arange(length), (3, 1))
        offset = origin = end = 0
        for tile, tile_features in zip(tiles, features, strict=True):
            start = tile_features.positions[0]
            # Tiles with no text between them are one video, and count from the same position.
            if start != end:
                origin = start + offset
            end = start + tile.tokens
            places = np.indices((1, *tile.grid)).reshape(3, -1)
            places[0] = tile.time
            positions[:, start:end] = origin + places
            # Text goes on after the greatest position on any axis.
            offset = origin + int(places.max()) + 1 - end
            positions[:, end:] = np.arange(end, length) + offset
        angles = self._decoder_rope.rows(positions[self._decoder_axes].T)
        return Media(features, angles, offset)

    def _clips_of_tiles(self, clip: Clip) -> list[Clip]:
        """Cut a clip into one for each tile. The last frame is repeated until it fills its tile."""
        count = self._frames_per_tile
        padding = -len(clip.frames) % count
        frames = clip.frames + clip.frames[-1:] * padding
        times = clip.times + clip.times[-1:] * padding
        firsts = range(0, len(frames), count)
        return [Clip(frames[first:][:count], times[first:][:count]) for first in firsts]

    def _grid(self, pixels: Pixels, least: float, most: float, detail: str) -> tuple[int, int]:
        if detail in _MOST_TOKENS:
            most = min(most, _MOST_TOKENS[detail] * self._token_edge**2)
        return _token_grid(pixels, self._token_edge, least, most)

    def _tile(self, frames: Sequence[Pixels], grid: tuple[int, int]) -> Tile:
        height, width = (tokens * self._token_edge for tokens in grid)
        resized = [resize(frame, height, width, self._filter) for frame in frames]
        return Tile(np.stack(resized), grid)


def _token_grid(pixels: Pixels, token_edge: int, least: float, most: float) -> tuple[int, int]:
    """Return the rows and columns of tokens that keep a picture's shape and bound its pixels."""
    height, width, _ = pixels.shape
    if max(height, width) / min(height, width) > _MOST_ASPECT_RATIO:
        raise RequestError(f"{width} by {height} has an aspect ratio over {_MOST_ASPECT_RATIO}")
    least = min(least, most)
    rows = round(height / token_edge)
    columns = round(width / token_edge)
    area = rows * columns * token_edge**2
    if area > most:
        shrinkage = math.sqrt(height * width / most)
        rows = max(1, math.floor(height / shrinkage / token_edge))
        columns = max(1, math.floor(width / shrinkage / token_edge))
    elif area < least:
        growth = math.sqrt(least / (height * width))
        rows = math.ceil(height * growth / token_edge)
        columns = math.ceil(width * growth / token_edge)
    return rows, columns


def pixel_bounds(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Return the least and the most pixels. Older configs have keys of their own."""
    least = settings.get("min_pixels") or settings["size"]["shortest_edge"]
    most = settings.get("max_pixels") or settings["size"]["longest_edge"]
    return int(least), int(most)
