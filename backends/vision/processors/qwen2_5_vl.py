"""Qwen2.5-VL: the tower takes its patches window by window, and a video's times are positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError
from backends.models.encoder import NamedRows
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.processor import (
    processor_settings,
    require_same_colours,
    require_settings,
    video_settings,
)
from backends.vision.processors.qwen_vl import DEFAULTS, QwenVlProcessor, pixel_bounds
from backends.vision.tiles import Clip, Tile, Visual

# So that a time which is a whole position but for its rounding counts as that.
_ROUNDING = 1e-6


class Qwen25VlProcessor(QwenVlProcessor):
    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        vision = source.config.vision_config
        self._positions_per_second: float = vision.tokens_per_second
        self._window_tokens: int = max(1, vision.window_size // self._token_edge)
        self._has_windows = not set(range(vision.depth)) <= set(vision.fullatt_block_indexes)
        sizes = {"patch_size": self._patch_size, "merge_size": self._merge}
        with processor_settings(source, DEFAULTS) as settings:
            require_settings(settings, **sizes)
        with video_settings(source) as video:
            require_settings(video, **sizes)
            require_same_colours(video, settings)
            # Of each frame. The published models have no settings for video.
            has_bounds = "size" in video or "max_pixels" in video
            self._frame_pixels = pixel_bounds(DEFAULTS | video if has_bounds else settings)

    def video(self, clip: Clip) -> Visual:
        grid = self._grid(clip.frames[0], *self._frame_pixels, "low")
        tiles = []
        for part in self._clips_of_tiles(clip):
            time = int(part.times[0] * self._positions_per_second + _ROUNDING)
            tiles.append(replace(self._tile(part.frames, grid), time=time))
        run = "<|video_pad|>" * sum(tile.tokens for tile in tiles)
        return Visual(f"<|vision_start|>{run}<|vision_end|>", tiles)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        windows = np.repeat(self._windows(tile), self._merge**2)
        order = np.argsort(windows, kind="stable")
        inputs = {name: rows[order] for name, rows in super().tower_inputs(tile).items()}
        if not self._has_windows:
            return inputs
        in_order = windows[order]
        firsts = np.searchsorted(in_order, in_order, side="left")
        lasts = np.searchsorted(in_order, in_order, side="right") - 1
        return {**inputs, "windows": np.stack([firsts, lasts], axis=1).astype(np.float32)}

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        """Put the tower's results back from the order of windows into that of the prompt."""
        in_rows = []
        for tile, by_window in zip(tiles, features, strict=True):
            order = np.argsort(self._windows(tile), kind="stable")
            in_rows.append(replace(by_window, values=by_window.values[np.argsort(order)]))
        return super().media(length, tiles, in_rows)

    def _windows(self, tile: Tile) -> NDArray[np.intp]:
        """Return a number for each token's window. Those at the edges may be smaller."""
        rows, columns = np.indices(tile.grid).reshape(2, -1) // self._window_tokens
        return np.asarray(rows * tile.grid[1] + columns)

    def _axes_of(self, sections: Sequence[int], pairs: int) -> NDArray[np.intp]:
        if sum(sections) != pairs:
            raise StartupError(
                f"mrope_section {sections} does not add up to a head's {pairs} pairs"
            )
        return np.repeat(np.arange(len(sections)) % 3, sections)
