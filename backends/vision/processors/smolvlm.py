"""SmolVLM (Idefics3): a picture becomes square tiles, and then one tile of the whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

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
)
from backends.vision.resizing import Filter, resize
from backends.vision.tiles import Clip, Pixels, Tile, Visual
from scheduler.arithmetic import round_up

_DEFAULTS = {
    "size": {"longest_edge": 4 * 364},
    "max_image_size": {"longest_edge": 364},
    "do_resize": True,
    "resample": Filter.LANCZOS,
    "image_mean": 0.5,
    "image_std": 0.5,
}
# transformers scales no picture beyond this, whatever the config says.
_LONGEST_EDGE = 4096
_BOUNDARY = "<fake_token_around_image>"


class SmolVlmProcessor:
    """Cuts pictures as transformers' `Idefics3ImageProcessor` does."""

    marker_pattern = "<image>"

    def __init__(self, source: ModelSource) -> None:
        config = source.config
        self.part_types = {"image": "image", "video": "image"}
        self.placeholder_ids = frozenset([config.image_token_id])
        self._patch_size: int = config.vision_config.patch_size
        self._merge: int = config.scale_factor
        # The tower has learned a square of positions with this side.
        self._learned_side: int = config.vision_config.image_size // self._patch_size
        with processor_settings(source, _DEFAULTS) as settings:
            self._normalise = Normaliser(settings)
            self._filter = read_filter(settings)
            self._scales_first = bool(settings["do_resize"])
            self._longest_edge = int(settings["size"]["longest_edge"])
            self._tile_edge = int(settings["max_image_size"]["longest_edge"])
        tokens_across = self._tile_edge // self._patch_size // self._merge
        self._grid = (tokens_across, tokens_across)

    def image(self, pixels: Pixels, detail: str) -> Visual:
        whole_tiles = max(pixels.shape[:2]) // self._tile_edge
        is_split = detail == "high" or (detail == "auto" and whole_tiles > 1)
        longest = self._longest_edge
        if is_split and detail == "auto":
            longest = min(longest, whole_tiles * self._tile_edge)
        if self._scales_first:
            pixels = resize(pixels, *_scaled_size(pixels, longest), self._filter)
        if is_split:
            pixels = resize(pixels, *_size_in_whole_tiles(pixels, self._tile_edge), self._filter)
        overview = self._tile(resize(pixels, self._tile_edge, self._tile_edge, self._filter))
        run = "<image>" * overview.tokens
        overview_text = f"{_BOUNDARY}<global-img>{run}{_BOUNDARY}"
        if not is_split or max(pixels.shape[:2]) == self._tile_edge:
            return Visual(overview_text, [overview])

        text = ""
        tiles = []
        for row, strip in enumerate(np.vsplit(pixels, len(pixels) // self._tile_edge), 1):
            for column, square in enumerate(np.hsplit(strip, strip.shape[1] // self._tile_edge), 1):
                text += f"{_BOUNDARY}<row_{row}_col_{column}>{run}"
                tiles.append(self._tile(square))
            text += "\n"
        return Visual(f"{text}\n{overview_text}", [*tiles, overview])

    def video(self, clip: Clip) -> Visual:
        return labelled_frames(self, clip)

    def tower_inputs(self, tile: Tile) -> NamedRows:
        frames = self._normalise(tile.pixels)
        patches = cut_patches(frames, tile.grid, self._merge, self._patch_size)
        rows, columns = patch_places(tile.grid, self._merge)
        learned = _learned_places(self._tile_edge // self._patch_size, self._learned_side)
        positions = learned_positions(learned[rows], learned[columns], self._learned_side)
        return {"patches": patches, "positions": positions}

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        return Media(features)

    def _tile(self, square: Pixels) -> Tile:
        return Tile(np.array(square[None]), self._grid)


def _scaled_size(pixels: Pixels, longest: int) -> tuple[int, int]:
    """Return the height and width at which the longer side is `longest`, and the other is even."""
    height, width = _with_longer_side(pixels.shape[0], pixels.shape[1], longest)
    if pixels.shape[1] >= pixels.shape[0]:
        height = max(1, round_up(height, 2))
    else:
        width = max(1, round_up(width, 2))
    if max(height, width) > _LONGEST_EDGE:
        height, width = _with_longer_side(height, width, _LONGEST_EDGE)
    return max(1, height), max(1, width)


def _size_in_whole_tiles(pixels: Pixels, tile_edge: int) -> tuple[int, int]:
    height, width, _ = pixels.shape
    height, width = _with_longer_side(height, width, round_up(max(height, width), tile_edge))
    return round_up(max(1, height), tile_edge), round_up(max(1, width), tile_edge)


def _with_longer_side(height: int, width: int, longer: int) -> tuple[int, int]:
    # Through the rounded ratio, as transformers does it, or a side could differ by one.
    ratio = width / height
    if width >= height:
        return int(longer / ratio), longer
    return longer, int(longer * ratio)


def _learned_places(patches: int, learned_side: int) -> NDArray[np.intp]:
    """Return the learned row that each row of patches takes, in transformers' float32."""
    step = 1 / learned_side
    boundaries = (step + step * np.arange(learned_side - 1)).astype(np.float32)
    fractions = np.arange(patches, dtype=np.float32) * (np.float32(1) / np.float32(patches))
    return np.searchsorted(boundaries, fractions, side="right")
