"""Qwen3-VL and Qwen3.5: pictures keep their shape, and tokens have a time, a row and a column."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import RequestError, StartupError, one_line
from backends.models.encoder import NamedRows
from backends.models.ops import Attention, DeltaRule
from backends.models.rope import axial_rope
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.processor import (
    Normaliser,
    cut_patches,
    patch_places,
    processor_settings,
    read_filter,
)
from backends.vision.resizing import Filter, resize
from backends.vision.tiles import Clip, Pixels, Tile, Visual

_DEFAULTS = {
    "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    "resample": Filter.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULT_VIDEO_SIZE = {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}
# The processor's own limit is 16 M pixels, and the tower's attention is quadratic in them.
_MOST_PIXELS = {"low": 512 * 512, "auto": 1024 * 1024}
_MOST_ASPECT_RATIO = 200
_START = "<|vision_start|>"
_END = "<|vision_end|>"


class Qwen3VlProcessor:
    """Makes one tile of an image, and one of every two frames of a video."""

    marker_pattern = r"<\|image_pad\|>|<\|vision_start\|><\|video_pad\|><\|vision_end\|>"

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        vision = config.vision_config
        self.part_types = {"image": "image", "video": "video"}
        self.placeholder_ids = frozenset([config.image_token_id, config.video_token_id])
        with processor_settings(source, _DEFAULTS) as settings:
            self._normalise = Normaliser(settings)
            self._filter = read_filter(settings)
            self._image_pixels = _image_pixels(settings)
        self._video_pixels = _video_pixels(source)
        self._patch_size: int = vision.patch_size
        self._merge: int = vision.spatial_merge_size
        self._token_edge = self._patch_size * self._merge
        self._frames_per_tile: int = vision.temporal_patch_size
        # The tower has learned a square of positions with this side.
        self._learned_side = math.isqrt(vision.num_position_embeddings)
        self._tower_rope = axial_rope(vision, vision.hidden_size // vision.num_heads)
        decoder_rope = source.decoder.ops_of_type(Attention)[0].rope
        assert decoder_rope is not None
        self._decoder_rope = decoder_rope
        self._decoder_axes = _decoder_axes(source, len(decoder_rope.inverse_frequencies))

    def image(self, pixels: Pixels, detail: str) -> Visual:
        least, most = self._image_pixels
        most = min(most, _MOST_PIXELS.get(detail, most))
        tile = self._tile([pixels], _token_grid(pixels, self._token_edge, least, most))
        return Visual("<|image_pad|>" * tile.tokens, [tile])

    def video(self, clip: Clip) -> Visual:
        # The last frame is repeated until it fills its tile.
        padding = -len(clip.frames) % self._frames_per_tile
        frames = clip.frames + clip.frames[-1:] * padding
        times = clip.times + clip.times[-1:] * padding
        least, most = (pixels / len(frames) for pixels in self._video_pixels)
        grid = _token_grid(frames[0], self._token_edge, least, min(most, _MOST_PIXELS["low"]))
        text = ""
        tiles = []
        for first in range(0, len(frames), self._frames_per_tile):
            end = first + self._frames_per_tile
            tile = self._tile(frames[first:end], grid)
            middle = (times[first] + times[end - 1]) / 2
            text += f"<{middle:.1f} seconds>{_START}{'<|video_pad|>' * tile.tokens}{_END}"
            tiles.append(tile)
        return Visual(text, tiles)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        frames = self._normalise(tile.pixels)
        # An image stands for all the frames of its tile.
        frames = np.broadcast_to(frames, (self._frames_per_tile, *frames.shape[1:]))
        rows, columns = patch_places(tile.grid, self._merge)
        by_row = _interpolation(tile.grid[0] * self._merge, self._learned_side)[rows]
        by_column = _interpolation(tile.grid[1] * self._merge, self._learned_side)[columns]
        positions = by_row[:, :, None] * by_column[:, None, :]
        # The row turns the first half of a head's pairs, and the column the second half.
        pairs_per_axis = len(self._tower_rope.inverse_frequencies) // 2
        places = np.repeat(np.stack([rows, columns], axis=1), pairs_per_axis, axis=1)
        return {
            "patches": cut_patches(frames, tile.grid, self._merge, self._patch_size),
            "positions": positions.reshape(len(positions), -1),
            "angles": self._tower_rope.rows(places),
        }

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        """Give each token a time, a row and a column. For text, the three are equal."""
        positions = np.tile(np.arange(length), (3, 1))
        offset = 0
        for tile, tile_features in zip(tiles, features, strict=True):
            start = tile_features.positions[0]
            end = start + tile.tokens
            positions[:, start:end] = start + offset + np.indices((1, *tile.grid)).reshape(3, -1)
            # A tile takes up only as many positions as its longer side has tokens.
            offset += max(tile.grid) - tile.tokens
            positions[:, end:] = np.arange(end, length) + offset
        angles = self._decoder_rope.rows(positions[self._decoder_axes].T)
        return Media(features, angles, offset)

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


def _interpolation(patches: int, learned_side: int) -> NDArray[np.float32]:
    """Return the weights, as [patch, learned place], that stretch one axis of the positions."""
    places = np.arange(patches, dtype=np.float32) * (learned_side - 1) / max(1, patches - 1)
    distances = np.abs(places[:, None] - np.arange(learned_side, dtype=np.float32))
    return np.asarray(np.maximum(1 - distances, 0), np.float32)


def _decoder_axes(source: ModelSource, pairs: int) -> NDArray[np.intp]:
    """Return whether time (0), row (1) or column (2) turns each pair of a decoder's head."""
    is_hybrid = bool(source.decoder.ops_of_type(DeltaRule))
    usual = (11, 11, 10) if is_hybrid else (24, 20, 20)
    sections = source.config.text_config.rope_parameters.get("mrope_section", usual)
    axes = np.zeros(pairs, np.intp)
    for axis in (1, 2):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes


def _image_pixels(settings: dict[str, Any]) -> tuple[int, int]:
    """Return the least and the most pixels of an image. Older configs have keys of their own."""
    least = settings.get("min_pixels") or settings["size"]["shortest_edge"]
    most = settings.get("max_pixels") or settings["size"]["longest_edge"]
    return int(least), int(most)


def _video_pixels(source: ModelSource) -> tuple[int, int]:
    """Return the least and the most pixels of all of a video's frames together."""
    alone = source.processor_configs.get("video_preprocessor_config.json", {})
    nested = source.processor_configs.get("processor_config.json", {}).get("video_processor", {})
    try:
        size = _DEFAULT_VIDEO_SIZE | alone.get("size", {}) | nested.get("size", {})
        return int(size["shortest_edge"]), int(size["longest_edge"])
    except (ValueError, TypeError, AttributeError) as error:
        message = f"the video settings in {source.path} are malformed: {one_line(error)}"
        raise StartupError(message) from error
