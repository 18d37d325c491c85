"""Gemma 4: a picture keeps its shape, and is scaled up or down to a budget of tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.models.encoder import NamedRows
from backends.models.layers.gemma4_vision import TOKEN_BUDGETS, longest_run
from backends.models.rope import axial_rope
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.processor import (
    CHANNELS,
    Normaliser,
    axial_angles,
    clock_time,
    cut_patches,
    patch_places,
    processor_settings,
    read_filter,
    require_same_colours,
    require_settings,
    video_settings,
    whole_runs,
)
from backends.vision.resizing import Filter, resize
from backends.vision.tiles import Clip, Pixels, Tile, Visual

_DEFAULTS = {
    "resample": Filter.BICUBIC,
    "do_normalize": False,
    "image_mean": 0.0,
    "image_std": 1.0,
    "max_soft_tokens": 280,
}
_VIDEO_DEFAULTS = {"max_soft_tokens": 70}
_BUDGET_OF_DETAIL = {"low": min(TOKEN_BUDGETS), "high": max(TOKEN_BUDGETS)}
_IMAGE = "<|image|>"
_VIDEO = "<|video|>"


class Gemma4UnifiedProcessor:
    """Makes one tile of an image or a frame. The encoder takes a row for each token."""

    marker_pattern = r"<\|image\|>|<\|video\|>"

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        self._patch_size: int = config.vision_config.patch_size
        self._merge: int = config.vision_config.pooling_kernel_size
        self._token_edge = self._patch_size * self._merge
        self._has_whole_runs = bool(longest_run(config))
        self._pad_id: int | None = config.text_config.pad_token_id

        self.part_types = {"image": "image", "video": "image"}
        self.placeholder_ids = frozenset([config.image_token_id])
        # The first tokenizers lack the video's placeholder. To the model, the two are the same.
        self._frame_placeholder = _IMAGE
        if source.tokenizer and config.video_token_id in source.tokenizer.special_ids:
            self.part_types["video"] = "video"
            self.placeholder_ids |= {config.video_token_id}
            self._frame_placeholder = _VIDEO

        with processor_settings(source, _DEFAULTS) as settings:
            self._normalise = Normaliser(settings)
            self._filter = read_filter(settings)
            self._image_budget = self._read_budget(settings)
        with video_settings(source) as video:
            require_same_colours(video, settings)
            self._frame_budget = self._read_budget(_VIDEO_DEFAULTS | video)

    def image(self, pixels: Pixels, detail: str) -> Visual:
        tile = self._tile(pixels, _BUDGET_OF_DETAIL.get(detail, self._image_budget))
        return Visual(f"<|image>{_IMAGE * tile.tokens}<image|>", [tile])

    def video(self, clip: Clip) -> Visual:
        tiles = [self._tile(frame, self._frame_budget) for frame in clip.frames]
        texts = [
            f"{clock_time(time)} <|image>{self._frame_placeholder * tile.tokens}<image|>"
            for time, tile in zip(clip.times, tiles, strict=True)
        ]
        return Visual(" ".join(texts), tiles)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        return _patches_and_places(self._normalise(tile.pixels), tile.grid, 1, self._token_edge)

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        runs = whole_runs(features) if self._has_whole_runs else ()
        # The layers' own embeddings of a picture are those of padding.
        return Media(features, whole_runs=runs, stand_in=self._pad_id)

    def _read_budget(self, settings: Mapping[str, Any]) -> int:
        require_settings(settings, patch_size=self._patch_size, pooling_kernel_size=self._merge)
        budget = settings["max_soft_tokens"]
        if budget not in TOKEN_BUDGETS:
            raise ValueError(f"max_soft_tokens is {budget}, which is not one of {TOKEN_BUDGETS}")
        return int(budget)

    def _tile(self, pixels: Pixels, budget: int) -> Tile:
        height, width, _ = pixels.shape
        edge = self._token_edge
        growth = math.sqrt(budget * edge**2 / (height * width))
        rows = math.floor(growth * height / edge)
        columns = math.floor(growth * width / edge)
        # A sliver becomes one line of tokens.
        if not rows:
            rows = 1
            columns = min(width // height, budget)
        elif not columns:
            rows = min(height // width, budget)
            columns = 1
        resized = resize(pixels, rows * edge, columns * edge, self._filter)
        return Tile(resized[None], (rows, columns))


class Gemma4Processor(Gemma4UnifiedProcessor):
    """Prepares the same tiles for a tower, which takes a row for each patch."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        vision = source.config.vision_config
        self._rope = axial_rope(vision, vision.head_dim)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        centred = 2 * (self._normalise(tile.pixels) - np.float32(0.5))
        inputs = _patches_and_places(centred, tile.grid, self._merge, self._patch_size)
        rows, columns = patch_places(tile.grid, self._merge)
        return {**inputs, "angles": axial_angles(self._rope, columns, rows)}


def _patches_and_places(
    frames: NDArray[np.float32], grid: tuple[int, int], merge: int, patch_size: int
) -> NamedRows:
    """Return each patch as [pixel, channel], with its row and its column."""
    patches = cut_patches(frames, grid, merge, patch_size)
    by_pixel = patches.reshape(len(patches), CHANNELS, -1).swapaxes(1, 2)
    rows, columns = patch_places(grid, merge)
    return {
        "patches": by_pixel.reshape(patches.shape),
        "column": columns[:, None].astype(np.float32),
        "row": rows[:, None].astype(np.float32),
    }
