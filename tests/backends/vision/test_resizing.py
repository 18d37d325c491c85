"""Our resizing gives the bytes that Pillow gives."""

import numpy as np
import pytest
from PIL import Image

from backends.vision.resizing import Filter, resize


@pytest.mark.parametrize("kind", Filter, ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((240, 320), (1536, 2048)),
        ((1536, 2048), (512, 512)),
        ((131, 77), (131, 300)),
        ((131, 77), (40, 77)),
        ((97, 400), (330, 101)),
        ((1, 1), (5, 9)),
        ((9, 5), (1, 1)),
        ((3, 5000), (2, 2048)),
        ((5000, 3), (2048, 2)),
        ((100, 100), (60, 80)),
        ((100, 100), (60, 81)),
        ((701, 7), (900, 5)),
    ],
)
def test_noise_is_resized_as_pillow_does(kind, old, new):
    pixels = np.random.default_rng(0).integers(0, 256, (*old, 3), np.uint8)
    expected = Image.fromarray(pixels).resize(new[::-1], Image.Resampling(kind))
    np.testing.assert_array_equal(resize(pixels, *new, kind), expected)


@pytest.mark.parametrize("kind", Filter, ids=lambda kind: kind.name)
def test_overshoot_at_an_edge_is_clipped(kind):
    pixels = np.zeros((8, 8, 3), np.uint8)
    pixels[4:, 4:] = 255
    expected = Image.fromarray(pixels).resize((50, 50), Image.Resampling(kind))
    np.testing.assert_array_equal(resize(pixels, 50, 50, kind), expected)
