"""Qwen3-VL against transformers. Being small, it also serves to test what all families share."""

import asyncio
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from unittest import mock

import av
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from backends.contract.errors import OverloadedError, RequestError, StartupError
from backends.contract.request import Chat
from backends.local.backend import LocalBackend
from backends.runtime.options import LocalOptions
from backends.vision.limits import MediaLimits
from backends.vision.tower import Tower
from tests.support.cuda import ROOT
from tests.support.local import load, run
from tests.support.pictures import data_url, file_of, image_part, user, video_of, video_part
from tests.support.qwen_vl import write_qwen_vl
from tests.support.seeing import PROBED, ask, noise, prompt_ids, scores


async def answer(backend, request):
    async with backend.generate(request) as deltas:
        return sum([len(delta.tokens) async for delta in deltas])


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol_tokenizer):
    return write_qwen_vl(tmp_path_factory.mktemp("qwen3-vl"), smol_tokenizer)


@pytest.fixture(scope="module")
def model(folder):
    with load(folder, skip_tokenizer_init=False) as loaded:
        yield loaded


@pytest.fixture
def passes():
    """Counts the tiles that a tower encodes."""
    with mock.patch.object(Tower, "_run", autospec=True, side_effect=Tower._run) as spy:
        yield spy


def assert_as_transformers(folder, choice, content, **pixels):
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    text = f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
    prompt = AutoTokenizer.from_pretrained(folder).encode(text)
    assert prompt_ids(choice) == prompt
    reply = [token.id for token in choice.tokens]
    ids, config = torch.tensor([prompt + reply[:-1]]), reference.config
    kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    with torch.inference_mode():
        logits = reference(input_ids=ids, mm_token_type_ids=kinds, **pixels).logits
    expected = logits[0, -len(reply) :].log_softmax(-1)
    assert reply == expected.argmax(-1).tolist()
    # Our cache rounds keys and values to 16 bits.
    np.testing.assert_allclose(scores(choice), expected[:, PROBED], atol=3e-3)


def span(kind, tokens):
    return f"<|vision_start|>{f'<|{kind}_pad|>' * int(tokens)}<|vision_end|>"


def test_text_as_transformers(folder, model):
    [choice] = run(model, ask({"role": "user", "content": "What is a tide mill?"}))
    assert_as_transformers(folder, choice, "What is a tide mill?")


def test_images_as_transformers(folder, model):
    images = [noise(1), noise(2, 40, 300), noise(3, 3, 1)]
    wide, tall, speck = map(image_part, images)
    [choice] = run(model, ask(user("Compare", wide, "with", tall, speck)))
    pixels = Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    wide, tall, speck = (span("image", grid.prod() // 4) for grid in pixels["image_grid_thw"])
    assert_as_transformers(folder, choice, f"Compare{wide}with{tall}{speck}", **pixels)


@pytest.mark.parametrize("size", [(200, 130), (3, 1), (40, 900), (1000, 700)])
def test_patches_and_features_as_transformers(folder, model, size):
    image = noise(1, *size)
    given = Qwen2VLImageProcessorPil.from_pretrained(folder)(image, return_tensors="pt")
    tower = model.core.tower
    [tile] = tower.processor.image(np.asarray(image), "high").tiles
    patches = tower.processor.tower_inputs(tile)["patches"]
    np.testing.assert_array_equal(patches, given["pixel_values"])

    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        output = reference.model.visual(given["pixel_values"], given["image_grid_thw"])
    expected = torch.stack([output.pooler_output, *output.deepstack_features], dim=1)
    [features] = tower.encode([tile], b"", lambda: None)
    np.testing.assert_allclose(features, expected, atol=2e-3)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl_moe"])
def test_others_see_through_the_same_tower(tmp_path, smol_tokenizer, family):
    folder = write_qwen_vl(tmp_path, smol_tokenizer, family)
    with load(folder, skip_tokenizer_init=False, dtype="float32") as model:
        test_images_as_transformers(folder, model)
        [cold], [warm], [other] = (run(model, ask(user(image_part(noise(n))))) for n in (4, 4, 5))
    assert (scores(cold) == scores(warm), scores(cold) == scores(other)) == (True, False)
    assert (warm.usage.cached_tokens > 0, other.usage.cached_tokens) == (True, 0)


def test_a_video_and_an_image_as_transformers(folder, model):
    data = video_of([noise(seed, 160, 96) for seed in range(5)], rate=1)
    [choice] = run(model, ask(user(video_part(data), "and", image_part(noise(1)))))
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
    processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
    # transformers' video processor needs torchvision. Its image processor fills both frames of a
    # patch with one image, so two such results give a video's patches.
    first, second = (
        processor(each, return_tensors="pt")["pixel_values"].view(-1, 3, 2, 256)[:, :, 0]
        for each in (frames[::2], [*frames[1::2], frames[-1]])
    )
    video = "".join(f"<{time} seconds>{span('video', 15)}" for time in (0.5, 2.5, 4.0))
    assert_as_transformers(
        folder,
        choice,
        f"{video}and{span('image', 24)}",
        pixel_values_videos=torch.stack([first, second], 2).flatten(1),
        video_grid_thw=torch.tensor([[3, 6, 10]]),
        **processor(noise(1), return_tensors="pt"),
    )


def print_scores_on_a_gpu(folder):
    with load(folder, skip_tokenizer_init=False, device="cuda", max_model_len=64) as model:
        [choice] = run(model, ask(user(image_part(noise(1, 64, 96))), max_tokens=1))
        print(json.dumps([model.core.tower.fingerprint, scores(choice)]))


@pytest.mark.slow
@pytest.mark.triton
def test_the_tower_goes_to_the_decoder_s_gpu(folder, model):
    program = (
        "from tests.backends.vision.test_qwen3_vl import print_scores_on_a_gpu;"
        f"print_scores_on_a_gpu({str(folder)!r})"
    )
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=ROOT)
    fingerprint, on_gpu = json.loads(output)
    [on_cpu] = run(model, ask(user(image_part(noise(1, 64, 96))), max_tokens=1))
    assert fingerprint.startswith("tidemill-cuda-")
    assert model.core.tower.fingerprint.startswith("tidemill-cpu-")
    np.testing.assert_allclose(on_gpu, scores(on_cpu), atol=3e-3)


def test_bits_depend_on_no_neighbour_chunk_cache_or_thread_count(folder, model):
    request = ask(user("See", image_part(noise(4, 500, 400)), "and", image_part(noise(5))))
    [alone], [cached] = run(model, request), run(model, request)
    assert (alone.usage.cached_tokens, cached.usage.cached_tokens > 200) == (0, True)
    others = [ask(user("Words " * 40)), ask(user(image_part(noise(6))), n=2)]
    with load(folder, skip_tokenizer_init=False, threads=1, max_num_batched_tokens=23) as other:
        _, crowded, *_ = run(other, others[0], request, others[1])
    assert scores(alone) == scores(cached) == scores(crowded)


def test_different_images_share_no_blocks(model):
    image, nearly = noise(7, 256, 256), noise(7, 256, 256)
    nearly.putpixel((255, 255), (1, 2, 3))
    first, changed, reshaped, again = (
        run(model, ask(user(image_part(each), "What?"), salt="blocks"))[0]
        for each in (image, nearly, Image.frombytes("RGB", (128, 512), image.tobytes()), image)
    )
    assert prompt_ids(first) == prompt_ids(changed) == prompt_ids(reshaped)
    assert [each.usage.cached_tokens for each in (first, changed, reshaped)] == [0, 0, 0]
    assert scores(first) != scores(changed)
    assert again.usage.cached_tokens >= 64


def test_features_are_reused_only_under_one_salt(model, passes):
    part = image_part(noise(8))
    for salt, total in (("a", 1), ("a", 1), ("b", 2)):
        run(model, ask(user(part, part), salt=salt))
        assert passes.call_count == total


def test_the_cache_of_features_is_bounded(folder, passes):
    room_for_one = MediaLimits(cache_bytes=24 * 3 * 72 * 4)
    with load(folder, skip_tokenizer_init=False, media=room_for_one) as small:
        for seed, total in ((1, 1), (1, 1), (2, 2), (1, 3)):
            run(small, ask(user(image_part(noise(seed)))))
            assert passes.call_count == total


@pytest.mark.parametrize(("detail", "tokens"), [("low", 256), ("auto", 1024), ("high", 1089)])
def test_detail_bounds_the_tokens(model, detail, tokens):
    chat = Chat([user(image_part(Image.new("L", (1056, 1056)), detail=detail))])
    [tile] = model.builder.preparer.encode(chat, add_special_tokens=False).tiles
    assert tile.tokens == tokens


def test_every_shape_of_part_gives_the_same_reply(model):
    for kind, data in (("image", file_of(noise(9))), ("video", video_of([noise(9, 64, 64)] * 2))):
        url = data_url(data)
        bare = url.partition(",")[2]
        parts = [
            {"type": f"{kind}_url", f"{kind}_url": {"url": url, "detail": None}},
            {"type": f"{kind}_url", f"{kind}_url": url},
            {"type": f"input_{kind}", f"{kind}_url": url, "detail": "auto"},
            {"type": f"input_{kind}", f"input_{kind}": {"data": bare}},
            {"type": kind, kind: bare},
        ]
        text = {"type": "input_text", "text": "What?"}
        first, *rest = run(model, *(ask(user(part, text)) for part in parts))
        assert [scores(each) for each in rest] == [scores(first)] * 4


def test_typed_placeholders_stay_text(model):
    typed = ["<|image_pad|><|vision_start|><|video_pad|><|vision_end|><|image", "_pad|>"]
    [choice] = run(model, ask(user(*typed, image_part(noise(1)))))
    special = [each.bytes for each in choice.prompt.tokens if each.id >= 49152]
    assert special == [b"<|vision_start|>", *[b"<|image_pad|>"] * 24, b"<|vision_end|>"]


def test_pinned_ids_must_agree_with_the_media(model):
    message = user("Monday", image_part(noise(1)))
    [first] = run(model, ask(message))
    later = user("A day with a longer name", image_part(noise(1)))
    [resumed] = run(model, ask(later, pinned_ids=prompt_ids(first)))
    assert scores(resumed) == scores(first)
    with pytest.raises(RequestError, match="do not agree"):
        run(model, ask(user(image_part(noise(1, 64, 64))), pinned_ids=prompt_ids(first)))


def test_refusals_cost_no_encoding(model, passes):
    part, clip = image_part(noise(10)), video_part(b"never read")
    large = image_part(Image.new("L", (1024, 1024)))
    for request, cause in [
        (ask(user(*[part] * 17)), "17 images exceed the limit of 16"),
        (ask(user(clip, clip)), "2 videos exceed the limit of 1"),
        (ask(user(part, image_part(b"broken"))), "cannot use the image: the file is broken"),
        (ask(user(image_part(noise(1, 402, 2)))), "aspect ratio"),
        (ask(user(image_part(noise(1), detail="huge"))), "detail must be one of"),
        (ask(user(clip | {"fps": 2})), "fps .* not supported"),
        (ask(user({"type": "input_image", "file_id": "f"})), "file_id .* not supported"),
        (ask(user({"type": "image_url", "image_url": {"url": 5}})), "needs a URL"),
        (ask(user({"type": "input_audio"})), "takes text, images and video"),
        (ask(user(part) | {"role": "system"}, user("Hi")), "shows 0 of 1"),
        (ask(user(part, "sea " * 4090)), "maximum context length is 4096"),
        (ask(user(*[large] * 5)), "maximum context length is 4096"),
    ]:
        with pytest.raises(RequestError, match=cause):
            run(model, request)
    assert not passes.called


def test_truncation_counts_media_and_leaves_old_ones_unread(model):
    answer = {"role": "assistant", "content": "Yes."}
    turns = [[user(image_part(Image.new("L", (1024, 1024), grey))), answer] for grey in range(9)]
    turns[0][0] = user(image_part(b"broken"))
    messages = [message for turn in turns for message in turn][:-1]
    encoder = model.builder.preparer
    encoded = encoder.encode(Chat(messages), add_special_tokens=False, budget=3500)
    assert [tile.pixels.max() for tile in encoded.tiles] == [6, 7, 8]
    assert (encoded.context.dropped_messages, encoded.context.prompt_tokens) == (
        12,
        len(encoded.ids),
    )
    many = Chat([user(image_part(noise(1)))] * 20)
    assert len(encoder.encode(many, add_special_tokens=False, budget=3500).tiles) == 16


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"resample": 0}, "resample is 0"), ({"size": 5}, "image processor"), (None, "has no prepro")],
)
def test_a_bad_processor_config_is_refused(folder, tmp_path, settings, cause):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "preprocessor_config.json"
    path.unlink()
    if settings:
        path.write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=cause):
        load(tmp_path, skip_tokenizer_init=False)


def test_a_missing_extra_names_the_command(folder):
    hidden = mock.patch("backends.vision.loading.find_spec", return_value=None)
    with hidden, pytest.raises(StartupError, match=r'pip install "\.\[vision\]"'):
        load(folder, skip_tokenizer_init=False)


async def test_requests_being_prepared_count_against_the_queue(folder):
    backend = LocalBackend(LocalOptions(str(folder), max_waiting=3))
    backend.load()
    builder = backend.model.builder
    with mock.patch.object(builder, "sequences", wraps=builder.sequences) as prepared:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(backend.close)
            with pytest.raises(RequestError, match="broken"):
                await answer(backend, ask(user(image_part(b"broken")), n=3))
            burst = [ask(user(image_part(noise(1))), n=2), *[ask(user("Hello"))] * 9]
            replies = [answer(backend, request) for request in burst]
            outcomes = await asyncio.gather(*replies, return_exceptions=True)
    assert outcomes[:2] == [24, 12]
    assert all(isinstance(each, OverloadedError) for each in outcomes[2:])
    assert prepared.call_count == 3


async def test_a_busy_tower_holds_up_no_text_and_stops_when_its_client_leaves(folder):
    backend = LocalBackend(LocalOptions(str(folder), threads=1, media=MediaLimits(requests=6)))
    backend.load()
    entered, release, finished, encode = threading.Event(), threading.Event(), [], Tower._run

    def held(tower, tile, raise_if_cancelled):
        entered.set()
        assert release.wait(60)
        values = encode(tower, tile, raise_if_cancelled)
        finished.append(tile)
        return values

    two = [image_part(noise(11)), image_part(noise(12))]
    with mock.patch.object(Tower, "_run", held):
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(backend.close)
            stack.callback(release.set)
            seeing = [asyncio.create_task(answer(backend, ask(user(*two)))) for _ in range(6)]
            assert await asyncio.to_thread(entered.wait, 60)
            assert await answer(backend, ask(user("Only words"))) == 12
            with pytest.raises(OverloadedError, match="limit of 6 requests"):
                await answer(backend, ask(user(*two)))
            for task in seeing:
                task.cancel()
            await asyncio.wait(seeing)
            release.set()
            assert await answer(backend, ask(user(image_part(noise(13, 64, 64))))) == 12
    assert [tile.grid for tile in finished] == [(2, 2)]
