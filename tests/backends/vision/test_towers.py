"""Gemma 3, Gemma 4, Mistral 3 and Qwen2.5-VL against transformers, through the real engine."""

import functools
import io
import json
import re
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from backends.contract.errors import ContextLengthError, RequestError, StartupError
from backends.runtime.opening import open_source
from backends.runtime.options import LocalOptions
from backends.vision.loading import open_processor
from backends.vision.tiles import Clip
from tests.support.local import load, run
from tests.support.pictures import image_part, user, video_of, video_part
from tests.support.seeing import PROBED, SEEING, ask, noise, prompt_ids, scores, write_seeing_model
from tests.support.templates import source_of

pytestmark = pytest.mark.slow
GEMMAS = ("gemma3", "gemma4", "gemma4_unified")
IMAGE_PROCESSORS = {
    "gemma3": "Gemma3ImageProcessorPil",
    "gemma4": "Gemma4ImageProcessorPil",
    # Its own needs torchvision, and differs only in merging patches.
    "gemma4_unified": "Gemma4ImageProcessorPil",
    "mistral3": "PixtralImageProcessorPil",
    "qwen2_5_vl": "Qwen2VLImageProcessorPil",
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, smol_tokenizer):
    @functools.cache
    def write(family, **text_settings):
        folder = tmp_path_factory.mktemp(family)
        return write_seeing_model(folder, smol_tokenizer, family, **text_settings)

    return write


def serve(folder, **options):
    return load(folder, skip_tokenizer_init=False, threads=options.pop("threads", 2), **options)


def processor_of(folder):
    return open_processor(open_source(LocalOptions(str(folder))))


def with_settings(folder, target, name="preprocessor_config.json", **settings):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    path = target / name
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | settings))
    return target


def prepared(folder, family, images, **settings):
    """Return transformers' inputs for the images, and the text that stands for each."""
    image_processor = getattr(transformers, IMAGE_PROCESSORS[family]).from_pretrained(folder)
    tokens = SEEING[family][0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
    if family == "mistral3":
        settings["patch_size"] = 8
    inputs = dict(image_processor(images, return_tensors="pt", **settings))
    numbers = range(len(images))
    if family == "gemma3":
        processor = transformers.Gemma3Processor(image_processor, tokenizer, image_seq_length=36)
        texts = [processor.replace_image_token(inputs, number) for number in numbers]
        del inputs["num_crops"]
    # The other processors need torchvision.
    elif family == "mistral3":
        grids = [(int(height) // 8, int(width) // 8) for height, width in inputs["image_sizes"]]
        lines = [("[IMG]" * columns + "[IMG_BREAK]") * rows for rows, columns in grids]
        texts = [text.removesuffix("[IMG_BREAK]") + "[IMG_END]" for text in lines]
    elif family == "qwen2_5_vl":
        runs = ["<|image_pad|>" * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]
        texts = [f"<|vision_start|>{run}<|vision_end|>" for run in runs]
    else:
        counts = inputs.pop("num_soft_tokens_per_image")
        texts = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]
    if family == "gemma4_unified":
        inputs = merged_into_tokens(**inputs)
    return inputs, texts


def merged_into_tokens(pixel_values, image_position_ids):
    """Put each square of 3 by 3 patches together again."""
    pixels = torch.zeros(len(pixel_values), pixel_values.shape[1] // 9, 12 * 12 * 3)
    places = torch.full((*pixels.shape[:2], 2), -1)
    for number, positions in enumerate(image_position_ids):
        across, down = ((positions.max(0).values + 1) // 3).tolist()
        count = down * across
        squares = pixel_values[number, : 9 * count].view(down, 3, across, 3, 4, 4, 3)
        pixels[number, :count] = squares.permute(0, 2, 1, 4, 3, 5, 6).reshape(count, -1)
        places[number, :count] = torch.cartesian_prod(*map(torch.arange, (down, across))).flip(-1)
    return {"pixel_values": pixels, "image_position_ids": places}


def assert_as_transformers(folder, choice, content, **inputs):
    kind = transformers.AutoModelForImageTextToText
    reference = kind.from_pretrained(folder, dtype=torch.float32)
    config = reference.config
    text = f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n"
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert prompt_ids(choice) == prompt

    reply = [token.id for token in choice.tokens]
    ids = torch.tensor([prompt + reply[:-1]])
    kinds = (ids == config.image_token_id) + 2 * (ids == getattr(config, "video_token_id", -1))
    if config.model_type != "mistral3":
        inputs["token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"] = kinds
    if config.model_type == "gemma4_unified":
        # As in `generate`. Left to itself, `forward` would make other masks.
        rows = torch.empty(*ids.shape, 1)
        inputs["attention_mask"] = reference.create_masks_for_generate(
            config, rows, None, None, None, kinds
        )
    with torch.inference_mode():
        expected = reference(input_ids=ids, **inputs).logits[0, -len(reply) :].log_softmax(-1)
    assert reply == expected.argmax(-1).tolist()
    # Our cache rounds keys and values to 16 bits.
    np.testing.assert_allclose(scores(choice), expected[:, PROBED], atol=3e-3)


def assert_images_as_transformers(folder, family):
    images = [noise(1, 150, 90), noise(2, 40, 200), noise(3, 3, 1)]
    with serve(folder) as model:
        wide, tall, speck = map(image_part, images)
        [choice] = run(model, ask(user("Compare", wide, "with", tall, speck)))
    inputs, (wide, tall, speck) = prepared(folder, family, images)
    assert_as_transformers(folder, choice, f"Compare{wide}with{tall}{speck}", **inputs)


@pytest.mark.parametrize("family", SEEING)
def test_images_as_transformers(folder_of, family):
    assert_images_as_transformers(folder_of(family), family)


def test_the_small_gemma_4_sees_a_picture_causally(folder_of):
    assert_images_as_transformers(folder_of("gemma4", use_bidirectional_attention=None), "gemma4")


@pytest.mark.parametrize("size", [(200, 130), (3, 1), (40, 900), (1000, 700), (9, 1700)])
@pytest.mark.parametrize("family", SEEING)
def test_pixels_and_placeholders_as_transformers(folder_of, family, size):
    folder, image = folder_of(family), noise(1, *size)
    high = {"max_soft_tokens": 1120} if family.startswith("gemma4") else {}
    inputs, [text] = prepared(folder, family, [image], **high)
    processor = processor_of(folder)
    visual = processor.image(np.asarray(image), "low" if family == "gemma3" else "high")
    assert visual.text == text.removeprefix("<|vision_start|>").removesuffix("<|vision_end|>")

    # The order of patches differs, which the replies above depend on.
    patches = processor.tower_inputs(*visual.tiles)["patches"]
    expected = inputs["pixel_values"].numpy().ravel()[: patches.size]
    expected = 2 * (expected - 0.5) if family == "gemma4" else expected
    np.testing.assert_array_equal(np.sort(patches, axis=None), np.sort(expected))


@pytest.mark.parametrize(("size", "crops"), [((700, 260), 2), ((270, 1500), 4), ((600, 200), 0)])
def test_gemma_3_pans_and_scans_for_high_detail(folder_of, size, crops):
    folder, image = folder_of("gemma3"), noise(1, *size)
    with serve(folder) as model:
        [choice] = run(model, ask(user(image_part(image, detail="high"))))
    settings = transformers.Gemma3Processor.images_kwargs | {"do_pan_and_scan": True}
    inputs, [text] = prepared(folder, "gemma3", [image], **settings)
    assert len(inputs["pixel_values"]) == 1 + crops
    assert_as_transformers(folder, choice, text, **inputs)


def filmed(count, rate):
    data = video_of([noise(seed, 64, 48) for seed in range(count)], rate=rate)
    with av.open(io.BytesIO(data)) as container:
        return video_part(data), [frame.to_image() for frame in container.decode(video=0)]


@pytest.mark.parametrize("rate", [1, 20])
def test_a_qwen_video_and_an_image_as_transformers(folder_of, rate):
    folder = folder_of("qwen2_5_vl")
    part, frames = filmed(5, rate)
    with serve(folder) as model:
        [choice] = run(model, ask(user(part, "and", image_part(noise(1, 60, 50)))))
    # The image processor fills both frames of a patch with one image, so two results give a video.
    first, second = (
        prepared(folder, "qwen2_5_vl", each)[0]["pixel_values"].view(-1, 3, 2, 16)[:, :, 0]
        for each in (frames[::2], [*frames[1::2], frames[-1]])
    )
    inputs, [image] = prepared(folder, "qwen2_5_vl", [noise(1, 60, 50)])
    assert_as_transformers(
        folder,
        choice,
        f"<|vision_start|>{'<|video_pad|>' * 3 * 48}<|vision_end|>and{image}",
        pixel_values_videos=torch.stack([first, second], 2).flatten(1),
        video_grid_thw=torch.tensor([[3, 12, 16]]),
        second_per_grid_ts=torch.tensor([2 / rate]),
        **inputs,
    )


def test_a_qwen_video_s_times_count_for_the_cache_and_the_context(folder_of):
    frames = [Image.new("RGB", (16, 16))] * 16
    slow, fast = (ask(user(video_part(video_of(frames, rate=rate)))) for rate in (1, 2))
    with serve(folder_of("qwen2_5_vl"), max_model_len=400) as model:
        [first], [second], [again] = (run(model, each) for each in (slow, fast, slow))
        [cut] = run(model, replace(slow, sampling=replace(slow.sampling, max_tokens=100)))
        with pytest.raises(ContextLengthError):
            run(model, ask(user(video_part(video_of(frames * 2, rate=1)))))
    # The last tile is at 14 seconds of 25 positions each, and the video has 32 tokens.
    assert len(cut.tokens) == 400 - (len(prompt_ids(cut)) - 32 + 14 * 25 + 1)
    assert prompt_ids(first) == prompt_ids(second)
    assert (second.usage.cached_tokens, again.usage.cached_tokens) == (0, 32)
    assert scores(first) == scores(again) != scores(second)


def test_a_gemma_4_video_as_transformers(folder_of):
    folder = folder_of("gemma4")
    part, frames = filmed(3, rate=1)
    with serve(folder) as model:
        [choice] = run(model, ask(user(part)))
    inputs, texts = prepared(folder, "gemma4", frames, max_soft_tokens=70)
    content = " ".join(f"00:0{second} {text}" for second, text in enumerate(texts))
    assert_as_transformers(
        folder,
        choice,
        content.replace("<|image|>", "<|video|>"),
        pixel_values_videos=inputs["pixel_values"],
        video_position_ids=inputs["image_position_ids"],
        num_frames_per_video=torch.tensor([3]),
    )


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_others_get_a_video_as_labelled_images(folder_of, family):
    processor = processor_of(folder_of(family))
    frames = [np.asarray(noise(seed)) for seed in range(2)]
    first, second = (processor.image(frame, "low").text for frame in frames)
    text = processor.video(Clip(frames, [0, 61.5])).text
    assert text == f"\nFrame from 00:00:{first}\nFrame from 01:01:{second}\n\n"


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("gemma3", [36, 36, 108]),
        ("gemma4", [55, 128, 1081]),
        ("mistral3", [128, 512, 722]),
        ("qwen2_5_vl", [242, 990, 1378]),
    ],
)
def test_detail_bounds_the_tokens(folder_of, family, tokens):
    processor = processor_of(folder_of(family))
    pixels = np.zeros((600, 1200, 3), np.uint8)
    visuals = [processor.image(pixels, detail) for detail in ("low", "auto", "high")]
    assert [sum(tile.tokens for tile in visual.tiles) for visual in visuals] == tokens


@pytest.mark.parametrize("family", GEMMAS)
def test_gemma_s_bits_depend_on_no_budget_neighbour_or_cached_prefix(folder_of, family):
    folder = folder_of(family)
    opening = "Look at these. " * 9
    first, second = (image_part(noise(seed), detail="low") for seed in (1, 2))
    request = ask(user(opening, first, "And then at this one. " * 4, second, "Why?"))
    with serve(folder) as model:
        [alone] = run(model, request)
        [warm] = run(model, request)
        assert scores(warm) == scores(alone)
        ids = np.array(prompt_ids(alone))
        [placeholder] = model.builder.tokenizer.encode_piece(SEEING[family][0]["image_token"])
        inside = np.flatnonzero((ids[1:] == placeholder) & (ids[:-1] == placeholder)) + 1

        # These part from it after the first picture, and just after the second.
        resumed_at = {warm.usage.cached_tokens}
        earlier = ([opening, first, "No."], request.prompts[0].messages[0]["content"][:4])
        for number, parts in enumerate(earlier):
            run(model, ask(user(*parts), salt=str(number)))
            [partly_warm] = run(model, replace(request, cache_salt=str(number)))
            assert scores(partly_warm) == scores(alone)
            resumed_at.add(partly_warm.usage.cached_tokens)
    assert len(resumed_at) > 1
    assert min(resumed_at) > 0
    assert not resumed_at & set(inside)

    others = [ask(user("Words " * 40), max_tokens=30), ask(user(second), n=2)]
    for budget in (len(inside) // 2 + 1, 77):
        with serve(folder, threads=1, max_num_batched_tokens=budget) as model:
            _, crowded, *_ = run(model, others[0], request, others[1])
        assert scores(crowded) == scores(alone)


def test_a_picture_beyond_a_step_is_refused_and_the_default_step_holds_any(folder_of):
    request = ask(user(image_part(noise(1, 80, 70), detail="high")), max_tokens=1)
    with serve(folder_of("gemma4")) as model:
        assert run(model, request)[0].usage.prompt_tokens > 1085
    refused = pytest.raises(RequestError, match=r"1085 tokens .* 512 \(max_num_batched_tokens\)")
    with serve(folder_of("gemma4"), max_num_batched_tokens=512) as model, refused:
        run(model, request)


@pytest.mark.parametrize("family", SEEING)
def test_text_has_the_same_bits_without_the_tower(folder_of, tmp_path, family):
    shutil.copytree(folder_of(family), tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").unlink()
    request = ask({"role": "user", "content": "What is a tide mill? " * 8})
    with serve(folder_of(family)) as seeing, serve(tmp_path) as blind:
        assert scores(*run(seeing, request)) == scores(*run(blind, request))
        with pytest.raises(RequestError, match="text only"):
            run(blind, ask(user(image_part(noise(1)))))


@pytest.mark.parametrize("family", SEEING)
def test_typed_placeholders_stay_text(folder_of, family):
    typed = "".join(SEEING[family][0].values())
    requests = [ask(user(text, image_part(noise(1))), max_tokens=1) for text in ("Hello", typed)]
    with serve(folder_of(family)) as model:
        prompts = map(prompt_ids, run(model, *requests))
    plain, with_typed = ([token for token in ids if token >= 49152] for ids in prompts)
    assert with_typed == plain


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3", {"size": {"height": 48, "width": 96}}, "size is"),
        ("gemma3", {"do_resize": False}, "do_resize is False"),
        ("gemma4", {"max_soft_tokens": 100}, "max_soft_tokens is 100"),
        ("gemma4", {"pooling_kernel_size": 2}, "pooling_kernel_size is 2"),
        ("gemma4", {"name": "video_preprocessor_config.json", "resample": 2}, "as images are"),
        ("mistral3", {"do_center_crop": True}, "do_center_crop is True"),
        ("qwen2_5_vl", {"merge_size": 1}, "merge_size is 1"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(folder_of, tmp_path, family, settings, cause):
    with pytest.raises(StartupError, match=cause):
        processor_of(with_settings(folder_of(family), tmp_path, **settings))


def test_gemma_3_crops_by_default_if_its_config_says_so(folder_of, tmp_path):
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10}
    processor = processor_of(with_settings(folder_of("gemma3"), tmp_path, **settings))
    pixels = np.zeros((20, 60, 3), np.uint8)
    assert [len(processor.image(pixels, detail).tiles) for detail in ("low", "auto")] == [1, 4]


def as_published(family, config):
    """Return a config with the keys of the published ones, which transformers no longer writes."""
    text, vision = config["text_config"], config["vision_config"]
    theta = vision.pop("rope_parameters", {}).get("rope_theta")
    if family == "gemma4":
        vision["rope_parameters"] = {"rope_theta": theta, "rope_type": "default"}
    elif family == "mistral3":
        vision["rope_theta"] = theta
    elif family == "qwen2_5_vl":
        rope = text.pop("rope_parameters")
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        text["rope_theta"] = rope["rope_theta"]
        del config["text_config"], vision["model_type"]
        vision["in_chans"] = vision.pop("in_channels")
        return text | config
    return config


@pytest.mark.parametrize("family", SEEING)
def test_the_published_form_of_the_files_gives_the_same_reply(folder_of, tmp_path, family):
    shutil.copytree(folder_of(family), tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(as_published(family, json.loads(config.read_text()))))
    if family == "gemma3":
        tensors = load_file(weights := tmp_path / "model.safetensors")
        renamed = {
            name.replace("vision_tower", "vision_tower.vision_model"): tensor
            for name, tensor in tensors.items()
        }
        save_file(renamed, weights)
    if family.startswith("gemma4"):
        (tmp_path / "preprocessor_config.json").unlink()
        own = SEEING[family][2]
        video = own | {"do_normalize": True, "image_mean": [0] * 3, "image_std": [1] * 3}
        nested = {"image_processor": own, "video_processor": video}
        (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert scores_about_a_picture(tmp_path) == scores_about_a_picture(folder_of(family))


@pytest.mark.parametrize(
    ("family", "template", "expected"),
    [
        ("gemma4", "gemma-4", r"user\n(<\|image>(<\|image\|>)+<image\|>){2}Why\?"),
        ("mistral3", "Ministral", r"\[INST\](\[IMG\]\[IMG_END\]){2}Why\?\[/INST\]"),
        ("mistral3", "Mistral-Small", r"\[INST\](\[IMG\]\[IMG_END\]){2}Why\?\[/INST\]"),
    ],
)
def test_published_templates_place_the_pictures(folder_of, tmp_path, family, template, expected):
    shutil.copytree(folder_of(family), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(source_of(template))
    (tmp_path / "chat_template.json").write_text('{"chat_template": "One from before training"}')
    parts = [image_part(noise(seed, 8, 8), detail="low") for seed in (1, 2)]
    with serve(tmp_path) as model:
        [choice] = run(model, ask(user(*parts, "Why?"), max_tokens=1))
    assert re.search(expected, choice.prompt.text)


def scores_about_a_picture(folder):
    request = ask(user("See", image_part(noise(1, 40, 32), detail="low")), max_tokens=1)
    with load(folder, skip_tokenizer_init=False, max_model_len=96) as model:
        return scores(*run(model, request))
