"""SmolVLM's prompts and tiles against transformers' processor."""

from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, Idefics3VisionConfig
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

from backends.chat.messages.parts import attachment_of
from backends.cpu.encoder import CpuEncoder
from backends.cpu.loading import choose_isa
from backends.models.source import open_folder
from backends.vision.limits import MediaLimits
from backends.vision.loading import open_processor
from backends.vision.model import Vision
from backends.vision.processor import cut_patches
from backends.vision.processors.smolvlm import _learned_places
from backends.vision.tower import Tower
from backends.weights.hub import locate
from tests.support.pictures import SMOL_VLM, disc, image_part


@pytest.fixture(scope="module")
def source():
    return open_folder(locate(SMOL_VLM), trust_remote_code=False, with_tokenizer=True)


@contextmanager
def seeing(source, threads):
    runner = CpuEncoder(source.vision_tower, choose_isa(None), threads)
    with (
        closing(Tower(open_processor(source), runner, MediaLimits().cache_bytes)) as tower,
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
    ours = open_processor(source)
    for tile, values in zip(visual.tiles, expected["pixel_values"][0], strict=True):
        patches = cut_patches(values.permute(1, 2, 0)[None].numpy(), (8, 8), 4, 16)
        np.testing.assert_array_equal(ours.tower_inputs(tile)["patches"], patches)


@pytest.mark.parametrize(("patches", "side"), [(32, 32), (26, 26), (27, 27), (26, 70), (32, 14)])
def test_learned_positions_as_transformers(patches, side):
    config = Idefics3VisionConfig(hidden_size=1, image_size=side, patch_size=1)
    embeddings = Idefics3VisionEmbeddings(config).requires_grad_(False)
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight[:, 0] = torch.arange(side * side)
    blank = torch.zeros(1, 3, patches, patches)
    expected = embeddings(blank, torch.ones(1, patches, patches, dtype=torch.bool))
    assert _learned_places(patches, side).tolist() == expected[0, :patches, 0].tolist()


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (3, 1), (1, 3), (5000, 1), (3, 5000)])
@pytest.mark.parametrize("detail", ["low", "auto"])
def test_slivers_keep_their_colour(vision, size, detail):
    for tile in read(vision, Image.new("RGB", size, (10, 20, 30)), detail).tiles:
        assert tile.pixels.shape == (1, 512, 512, 3)
        assert (tile.pixels == (10, 20, 30)).all()


@pytest.mark.slow
def test_features_depend_on_no_neighbour_or_thread_count(source, vision):
    red, blue = (read(vision, disc(colour), "low").tiles[0] for colour in ("red", "blue"))
    run = [source.config.image_token_id] * 64
    with seeing(source, threads=1) as single:
        alone = single.encode(run, [red], b"", lambda: None)
    together = vision.encode([*run, 5, *run], [blue, red], b"", lambda: None)
    assert np.array_equal(alone.features[0].values, together.features[1].values)
