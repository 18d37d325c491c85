"""Small configs of vision models, and towers with random weights and no files."""

import copy

import numpy as np

from backends.models.families import family_of
from backends.models.weights import Weights
from backends.weights.checkpoint import Checkpoint
from backends.weights.quantising import Quantiser
from backends.weights.tensors import from_floats
from tests.support.families import EXPERTS

_TEXT = {
    "vocab_size": 333,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "pad_token_id": None,
}
_VISION = {"hidden_size": 40, "intermediate_size": 52, "patch_size": 4}
SMALL_TOWERS = {
    "idefics3": {
        "text_config": {"model_type": "llama", **_TEXT},
        "vision_config": {
            **_VISION,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "image_size": 24,
        },
        "scale_factor": 2,
        "image_token_id": 1,
        "pad_token_id": None,
    },
    "qwen3_vl": {
        "text_config": {
            **_TEXT,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "mrope_section": [6, 5, 5],
            },
        },
        "vision_config": {
            **_VISION,
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 72,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0],
        },
        "image_token_id": 1,
        "video_token_id": 2,
    },
}
SMALL_TOWERS["qwen3_vl_moe"] = copy.deepcopy(SMALL_TOWERS["qwen3_vl"])
SMALL_TOWERS["qwen3_vl_moe"]["text_config"] |= EXPERTS


def config_of(family, settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(family, **copy.deepcopy(settings))


def random_tower(family, settings):
    import torch
    from transformers import AutoModelForImageTextToText

    config = config_of(family, settings)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)
    numbers = np.random.default_rng(0)
    tensors = {}
    for name, weight in model.named_parameters():
        if "text_model" in name or "language_model" in name or "lm_head" in name:
            continue
        mean = 1 if "norm" in name and name.endswith("weight") else 0
        spread = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.2
        tensors[name] = from_floats(mean + spread * numbers.standard_normal(weight.shape, "f"))
    weights = Weights(Checkpoint(tensors), Quantiser(None))
    return family_of(family).vision.build_tower(config, weights)
