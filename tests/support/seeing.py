"""Small models that see, with random weights and SmolLM2's vocabulary, and requests to them."""

import copy
import json

import numpy as np
from PIL import Image

from backends.contract.request import Chat, GenerationRequest
from backends.contract.sampling import SamplingParams
from tests.support import qwen_vl
from tests.support.models import perturb
from tests.support.towers import SMALL_TOWERS, config_of

_GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "video_token": "<|video|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
}
_GEMMA4 = (_GEMMA4_TOKENS, "<|{{ part.type }}|>", {"patch_size": 4, "max_soft_tokens": 140})
# Each has its special tokens, what its template writes for a picture, and its processor's config.
SEEING = {
    "gemma3": (
        {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "<start_of_image>",
        {"size": {"height": 48, "width": 48}, "do_pan_and_scan": None, "resample": 2},
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "mistral3": (
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "[IMG]",
        {"size": {"longest_edge": 300}, "patch_size": 4},
    ),
    "qwen2_5_vl": (
        {name.removesuffix("_id"): text for name, text in qwen_vl.TOKENS.items()},
        qwen_vl.MARKER,
        {"min_pixels": 256, "max_pixels": 90000, "patch_size": 4, "merge_size": 2},
    ),
}
PROBED = tuple(range(0, 49000, 97))


def noise(seed, width=200, height=130):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def ask(*messages, salt="", max_tokens=12, n=1, **chat):
    sampling = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    settings = {"logprobs": 0, "probe_ids": PROBED, "return_prompt": True, "cache_salt": salt}
    return GenerationRequest([Chat(messages, **chat)], sampling, n, **settings)


def prompt_ids(choice):
    return [token.id for token in choice.prompt.tokens]


def scores(choice):
    return [[each.logprob for each in token.probed] for token in choice.tokens]


def write_seeing_model(folder, tokenizer, family, **text_settings):
    import torch
    from transformers import AutoModelForImageTextToText

    tokens, marker, processor = SEEING[family]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    tokenizer.chat_template = qwen_vl.TEMPLATE.replace(qwen_vl.MARKER, marker)
    tokenizer.save_pretrained(folder)

    settings = copy.deepcopy(SMALL_TOWERS[family])
    text = settings["text_config"]
    text |= {key: len(tokenizer) for key in text if key.startswith("vocab_size")}
    text |= {"max_position_embeddings": 4096, **text_settings}
    config = config_of(family, settings)
    for name in tokens.keys() & {"image_token", "video_token"}:
        setattr(config, f"{name}_id", tokenizer.convert_tokens_to_ids(tokens[name]))

    torch.manual_seed(0)
    model = perturb(AutoModelForImageTextToText.from_config(config))
    for name, buffer in model.named_buffers():
        if name.endswith(("_max", "std_bias", "std_scale")):
            buffer.uniform_(1, 2)
        elif name.endswith("_min"):
            buffer.uniform_(-2, -1)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
