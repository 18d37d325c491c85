"""SmolVLM's prompts and tiles against transformers' processor."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from backends.chat.messages.parts import attachment_of
from backends.models.source import open_folder
from backends.vision.encoder import normalised
from backends.vision.limits import MediaLimits
from backends.vision.loading import load_tower
from backends.vision.model import Vision
from backends.weights.hub import locate
from tests.support.pictures import SMOL_VLM, disc, image_part


@pytest.fixture(scope="module")
def source():
    return open_folder(locate(SMOL_VLM), trust_remote_code=False, with_tokenizer=True)


@contextmanager
def seeing(source, threads):
    with (
        closing(load_tower(source, threads, MediaLimits().cache_bytes)) as tower,
        closing(Vision(tower, MediaLimits(), None)) as vision,
    ):
        yield vision


@pytest.fixture(scope="module")
def vision(source):
    with seeing(source, threads=2) as opened:
        yield opened


@pytest.fixture(scope="module")
def processor(source):
    return AutoProcessor.from_pretrained(source.path)


def read(vision, image, detail):
    return vision.read(attachment_of(image_part(image, detail=detail)), lambda: None)


WHOLE = {"do_image_splitting": False}


@pytest.mark.parametrize(
    ("size", "detail", "tiles", "settings"),
    [
        ((40, 40), "high", 17, {}),
        ((300, 700), "high", 9, {}),
        ((1500, 900), "low", 1, WHOLE),
        ((40, 40), "auto", 1, WHOLE),
        ((1023, 700), "auto", 1, WHOLE),
        ((1100, 400), "auto", 3, {"size": {"longest_edge": 1024}}),
        ((1000, 2600), "auto", 9, {}),
    ],
)
def test_tiles_as_transformers(source, vision, processor, size, detail, tiles, settings):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), "u1"))
    visual = read(vision, image, detail)
    expected = processor(text="<image>", images=[image], return_tensors="pt", **settings)
    assert len(visual.tiles) == tiles
    ids = source.tokenizer.encode(visual.text, add_special_tokens=False)
    assert ids == expected["input_ids"][0].tolist()
    pixels = torch.cat([normalised(tile, processor.image_processor) for tile in visual.tiles])
    assert torch.equal(pixels, expected["pixel_values"][0])


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (3, 1), (1, 3), (5000, 1), (3, 5000)])
@pytest.mark.parametrize("detail", ["low", "auto"])
def test_slivers_keep_their_colour(vision, size, detail):
    for tile in read(vision, Image.new("RGB", size, (10, 20, 30)), detail).tiles:
        assert tile.pixels.shape == (1, 3, 512, 512)
        assert (tile.pixels[0].T == (10, 20, 30)).all()


@pytest.mark.slow
def test_features_depend_on_no_neighbour_or_thread_count(source, vision):
    red, blue = (read(vision, disc(colour), "low").tiles[0] for colour in ("red", "blue"))
    run, threads = [source.config.image_token_id] * 64, torch.get_num_threads()
    with seeing(source, threads=1) as single:
        alone = single.encode(run, [red], b"", lambda: None)
    together = vision.encode([*run, 5, *run], [blue, red], b"", lambda: None)
    assert np.array_equal(alone.features[0].values, together.features[1].values)
    assert torch.get_num_threads() == threads
