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
from backends.models.rope import Rope
from backends.models.source import ModelSource
from backends.vision.features import Features, Media
from backends.vision.resizing import Filter
from backends.vision.tiles import Clip, Pixels, Tile, Visual

CHANNELS = 3
# The defaults of the processors that come from CLIP's.
CLIP_COLOURS = {
    "resample": Filter.BICUBIC,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}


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


@contextlib.contextmanager
def video_settings(source: ModelSource) -> Iterator[dict[str, Any]]:
    """Read the video processor's config, if there is one. Errors are as in `processor_settings`."""
    alone = source.processor_configs.get("video_preprocessor_config.json", {})
    nested = source.processor_configs.get("processor_config.json", {}).get("video_processor", {})
    try:
        yield {key: value for key, value in {**alone, **nested}.items() if value is not None}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        message = f"the video settings in {source.path} are malformed: {one_line(error)}"
        raise StartupError(message) from error


def require_settings(settings: Mapping[str, Any], **needed: Any) -> None:
    """Refuse settings that differ from these. Pictures must be resized, and never cropped."""
    for name, value in ({"do_resize": True, "do_center_crop": False} | needed).items():
        if settings.get(name, value) != value:
            raise ValueError(f"{name} is {settings[name]}, and only {value} is supported")


def require_same_colours(video: Mapping[str, Any], image: Mapping[str, Any]) -> None:
    """Refuse video settings that would filter or normalise frames in another way than images."""
    own = {**image, **video}
    levels = np.arange(256, dtype=np.uint8)[:, None]
    is_alike = np.allclose(Normaliser(own)(levels), Normaliser(image)(levels))
    if not is_alike or read_filter(own) != read_filter(image):
        raise ValueError("frames must be filtered and normalised as images are")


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


def learned_positions(
    rows: NDArray[np.intp], columns: NDArray[np.intp], side: int
) -> NDArray[np.float32]:
    """Return the input `positions` for patches that each take one place of a learned square."""
    positions = np.zeros((len(rows), side * side), np.float32)
    positions[np.arange(len(rows)), rows * side + columns] = 1
    return positions


def axial_angles(
    rope: Rope, first: NDArray[np.intp], second: NDArray[np.intp]
) -> NDArray[np.float32]:
    """Return the input `angles`. Each patch's place on an axis turns half of a head's pairs."""
    pairs_per_axis = len(rope.inverse_frequencies) // 2
    return rope.rows(np.repeat(np.stack([first, second], axis=1), pairs_per_axis, axis=1))


def whole_runs(features: Sequence[Features]) -> list[range]:
    """Return the positions of each tile, for a model in which a tile's tokens see each other."""
    return [range(tile.positions[0], tile.positions[0] + len(tile.positions)) for tile in features]


def clock_time(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes:02}:{rest:02}"


def labelled_frames(processor: Processor, clip: Clip) -> Visual:
    """Show a video as a series of images, to a model that has no video input of its own.

    The labels are SmolVLM2's, without its introduction, which SmolVLM repeats.
    """
    text = ""
    tiles: list[Tile] = []
    for frame, time in zip(clip.frames, clip.times, strict=True):
        visual = processor.image(frame, "low")
        text += f"\nFrame from {clock_time(time)}:{visual.text}"
        tiles += visual.tiles
    return Visual(text + "\n\n", tiles)
