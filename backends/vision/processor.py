"""Prepares pictures for a vision tower: what each family supplies, and the steps that they share.

Nothing here may use a function whose result depends on the machine.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from backends.contract.errors import StartupError, one_line
from backends.models.encoder import NamedRows
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.resizing import Filter
from backends.vision.tiles import Clip, Pixels, Tile, Visual

CHANNELS = 3


class Processor(Protocol):
    """Turns a family's pictures into prompt text and into the inputs of its tower."""

    # For "image" and "video", the type of content part that the chat template knows.
    part_types: dict[str, str]
    # Matches what the chat template writes for one such part.
    marker_pattern: str
    placeholder_ids: frozenset[int]

    def image(self, pixels: Pixels, detail: str) -> Visual: ...

    def video(self, clip: Clip) -> Visual: ...

    def tower_inputs(self, tile: Tile) -> NamedRows: ...

    def media(self, length: int, tiles: Sequence[Tile], features: Sequence[Features]) -> Media:
        """Return what the decoder needs for a prompt of `length` tokens with these tiles."""


@contextlib.contextmanager
def processor_settings(
    source: ModelSource, defaults: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Read the image processor's config. A bad value that is met in the block refuses the model."""
    stored = source.image_settings
    if stored is None:
        cause = f"{source.path} has no preprocessor_config.json"
        raise StartupError(f"cannot load the image processor: {cause}")
    try:
        given = {key: value for key, value in stored.items() if value is not None}
        yield {**defaults, **given}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = one_line(error)[:300]
        raise StartupError(f"cannot load the image processor in {source.path}: {cause}") from error


def read_filter(settings: Mapping[str, Any]) -> Filter:
    if settings["resample"] not in list(Filter):
        known = ", ".join(f"{kind.value} ({kind.name.lower()})" for kind in Filter)
        raise ValueError(f"resample is {settings['resample']}, which is not one of {known}")
    return Filter(settings["resample"])


class Normaliser:
    """Turns bytes into the floats that a tower takes, rounded as transformers rounds them."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        levels = np.arange(256, dtype=np.float64)
        if settings.get("do_rescale", True):
            levels *= settings.get("rescale_factor", 1 / 255)
        # [byte, channel]
        self._table = np.repeat(levels.astype(np.float32)[:, None], CHANNELS, axis=1)
        if settings.get("do_normalize", True):
            self._table -= np.array(settings["image_mean"], np.float32)
            self._table /= np.array(settings["image_std"], np.float32)

    def __call__(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._table[pixels, np.arange(CHANNELS)]


def patch_places(grid: tuple[int, int], merge: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the row and the column of each patch of a tile, in the order of the tower's rows.

    A token is `merge` by `merge` patches. Each token's patches come together, so the tower
    merges them by joining consecutive rows.
    """
    token_row, token_column, inner_row, inner_column = np.indices((*grid, merge, merge))
    rows = token_row * merge + inner_row
    columns = token_column * merge + inner_column
    return rows.ravel(), columns.ravel()


def cut_patches(
    frames: NDArray[np.float32], grid: tuple[int, int], merge: int, patch_size: int
) -> NDArray[np.float32]:
    """Return a row of [channel, frame, pixel] for each patch, in the order of `patch_places`."""
    down = grid[0] * merge
    across = grid[1] * merge
    covered = frames[:, : down * patch_size, : across * patch_size]
    cut = covered.reshape(len(frames), down, patch_size, across, patch_size, CHANNELS)
    by_place = cut.transpose(1, 3, 5, 0, 2, 4)
    return by_place[patch_places(grid, merge)].reshape(down * across, -1)
