"""Gemma 3: a picture is squeezed into a square tile, and a long one may get crops too."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from backends.models.encoder import NamedRows
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.processor import (
    Normaliser,
    cut_patches,
    labelled_frames,
    learned_positions,
    patch_places,
    processor_settings,
    read_filter,
    require_settings,
    whole_runs,
)
from backends.vision.resizing import Filter, resize
from backends.vision.tiles import Clip, Pixels, Tile, Visual
from scheduler.arithmetic import ceil_div

_DEFAULTS = {
    "size": {"height": 224, "width": 224},
    "resample": Filter.BILINEAR,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pan_and_scan": False,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Processor:
    """Makes one tile of a picture, and one of each crop that "pan and scan" takes."""

    marker_pattern = "<start_of_image>"

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        self.part_types = {"image": "image", "video": "image"}
        self.placeholder_ids = frozenset([config.image_token_id])
        self._patch_size: int = config.vision_config.patch_size
        self._edge: int = config.vision_config.image_size
        tokens_across = math.isqrt(config.mm_tokens_per_image)
        self._grid = (tokens_across, tokens_across)
        self._merge = self._edge // self._patch_size // tokens_across
        with processor_settings(source, _DEFAULTS) as settings:
            require_settings(settings, size={"height": self._edge, "width": self._edge})
            self._normalise = Normaliser(settings)
            self._filter = read_filter(settings)
            self._crops_unasked = bool(settings["do_pan_and_scan"])
            self._least_crop = max(1, int(settings["pan_and_scan_min_crop_size"]))
            self._most_crops = max(1, int(settings["pan_and_scan_max_num_crops"]))
            self._least_ratio = float(settings["pan_and_scan_min_ratio_to_activate"])

    def image(self, pixels: Pixels, detail: str) -> Visual:
        whole = self._tile(pixels)
        text = f"\n\n<start_of_image>{'<image_soft_token>' * whole.tokens}<end_of_image>\n\n"
        wants_crops = detail == "high" or (detail == "auto" and self._crops_unasked)
        crops = self._crops(pixels) if wants_crops else []
        if crops:
            # The model was trained with these words.
            original = f"Here is the original image {text}"
            others = " ".join([text] * len(crops))
            text = f"{original} and here are some crops to help you see better {others}"
        return Visual(text, [whole, *map(self._tile, crops)])

    def video(self, clip: Clip) -> Visual:
        return labelled_frames(self, clip)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        frames = self._normalise(tile.pixels)
        rows, columns = patch_places(tile.grid, self._merge)
        return {
            "patches": cut_patches(frames, tile.grid, self._merge, self._patch_size),
            "positions": learned_positions(rows, columns, self._edge // self._patch_size),
        }

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        return Media(features, whole_runs=whole_runs(features))

    def _tile(self, pixels: Pixels) -> Tile:
        return Tile(resize(pixels, self._edge, self._edge, self._filter)[None], self._grid)

    def _crops(self, pixels: Pixels) -> list[Pixels]:
        """Cut a picture's longer side into parts that are about square, if they are not small."""
        height, width, _ = pixels.shape
        shorter, longer = sorted((height, width))
        if longer / shorter < self._least_ratio:
            return []
        count = min(math.floor(longer / shorter + 0.5), longer // self._least_crop)
        count = min(max(count, 2), self._most_crops)
        size = ceil_div(longer, count)
        if min(size, shorter) < self._least_crop:
            return []
        return np.split(pixels, range(size, longer, size), axis=1 if width >= height else 0)
