"""Makes a prompt about a picture, from its decoded pixels on. It needs no torch."""

import contextlib

import numpy as np

from backends.cpu.encoder import CpuEncoder
from backends.cpu.loading import choose_isa
from backends.vision.features import Features
from backends.vision.loading import open_processor
from backends.vision.tower import Tower


def picture(height, width):
    """A red disc on a background that has some texture."""
    row, column, channel = np.indices((height, width, 3))
    background = 255 - (row * row * 7 + column * 13 + channel * row * column) % 61
    is_inside = (
        9 * ((row - height // 2) ** 2 + (column - width // 2) ** 2) < min(height, width) ** 2
    )
    return np.where(is_inside, np.where(channel == 0, 220, 20), background).astype(np.uint8)


def prompt_about(source, options, size, detail, before, after):
    """Return a prompt's ids and media. The tokens `before` come before each tile."""
    processor = open_processor(source)
    tiles = processor.image(picture(*size), detail).tiles
    runner = CpuEncoder(source.vision_tower, choose_isa(options.instruction_set), options.threads)
    with contextlib.closing(Tower(processor, runner, cache_bytes=0)) as tower:
        encoded = tower.encode(tiles, b"", lambda: None)
    ids, features = [], []
    for tile, values in zip(tiles, encoded, strict=True):
        ids += before
        features.append(Features(range(len(ids), len(ids) + tile.tokens), values, b""))
        ids += [source.config.image_token_id] * tile.tokens
    ids += after
    return ids, processor.media(len(ids), tiles, features)
