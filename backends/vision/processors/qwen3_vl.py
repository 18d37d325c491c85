"""Qwen3-VL and Qwen3.5: learned positions are stretched, and a video's times are written out."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from backends.models.encoder import NamedRows
from backends.models.source import ModelSource
from backends.vision.processor import (
    patch_places,
    video_settings,
)
from backends.vision.processors.qwen_vl import QwenVlProcessor, pixel_bounds
from backends.vision.tiles import Clip, Tile, Visual

_DEFAULT_VIDEO_SIZE = {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}


class Qwen3VlProcessor(QwenVlProcessor):
    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        with video_settings(source) as video:
            # Of all of a video's frames together.
            self._video_pixels = pixel_bounds({"size": _DEFAULT_VIDEO_SIZE | video.get("size", {})})
        # The tower has learned a square of positions with this side.
        self._learned_side = math.isqrt(source.config.vision_config.num_position_embeddings)

    def video(self, clip: Clip) -> Visual:
        parts = self._clips_of_tiles(clip)
        frames = len(parts) * self._frames_per_tile
        least, most = (pixels / frames for pixels in self._video_pixels)
        grid = self._grid(clip.frames[0], least, most, "low")
        tiles = [self._tile(part.frames, grid) for part in parts]
        run = f"<|vision_start|>{'<|video_pad|>' * tiles[0].tokens}<|vision_end|>"
        middles = [(part.times[0] + part.times[-1]) / 2 for part in parts]
        return Visual("".join(f"<{middle:.1f} seconds>{run}" for middle in middles), tiles)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        rows, columns = patch_places(tile.grid, self._merge)
        by_row = _interpolation(tile.grid[0] * self._merge, self._learned_side)[rows]
        by_column = _interpolation(tile.grid[1] * self._merge, self._learned_side)[columns]
        positions = by_row[:, :, None] * by_column[:, None, :]
        return {**super().tower_inputs(tile), "positions": positions.reshape(len(positions), -1)}

    def _axes_of(self, sections: Sequence[int], pairs: int) -> NDArray[np.intp]:
        axes = np.zeros(pairs, np.intp)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes


def _interpolation(patches: int, learned_side: int) -> NDArray[np.float32]:
    """Return the weights, as [patch, learned place], that stretch one axis of the positions."""
    places = np.arange(patches, dtype=np.float32) * (learned_side - 1) / max(1, patches - 1)
    distances = np.abs(places[:, None] - np.arange(learned_side, dtype=np.float32))
    return np.asarray(np.maximum(1 - distances, 0), np.float32)
