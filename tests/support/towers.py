"""Small configs of vision models, and towers with random weights and no files."""

import copy

import numpy as np

from backends.models.families import family_of
from backends.models.weights import Weights
from backends.weights.checkpoint import Checkpoint
from backends.weights.quantising import Quantiser
from backends.weights.tensors import from_floats
from tests.support.families import EXPERTS, GEMMA, GEMMA4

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

_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_TEXT = _TEXT | GEMMA4 | {"pad_token_id": 0, "use_bidirectional_attention": "vision"}
_IDS = {"image_token_id": 1, "video_token_id": 2}
SMALL_TOWERS["gemma3"] = {
    # A picture has more tokens than the window.
    "text_config": _TEXT | GEMMA | {"query_pre_attn_scalar": 12, "final_logit_softcapping": None},
    "vision_config": _VISION | _LAYERS | {"image_size": 48, "vision_use_head": False},
    "mm_tokens_per_image": 36,
    "image_token_index": 1,
}
SMALL_TOWERS["gemma4"] = {
    "text_config": _GEMMA4_TEXT
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 333}
    | {"num_kv_shared_layers": 2},
    "vision_config": _VISION
    | _LAYERS
    | {"num_key_value_heads": 2, "head_dim": 20, "position_embedding_size": 3360}
    | {"use_clipped_linears": True, "standardize": True},
    **_IDS,
}
SMALL_TOWERS["gemma4_unified"] = {
    "text_config": _GEMMA4_TEXT,
    "vision_config": {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40},
    **_IDS,
}
SMALL_TOWERS["mistral3"] = {
    "text_config": {"model_type": "mistral", "sliding_window": None, **_TEXT},
    "vision_config": _VISION | _LAYERS | {"model_type": "pixtral", "hidden_act": "silu"},
    "image_token_index": 1,
}
SMALL_TOWERS["qwen2_5_vl"] = {
    "text_config": SMALL_TOWERS["qwen3_vl"]["text_config"] | {"hidden_size": 128},
    "vision_config": _VISION
    | {"depth": 3, "num_heads": 2, "out_hidden_size": 128, "tokens_per_second": 25}
    | {"window_size": 24, "fullatt_block_indexes": [1]},
    **_IDS,
}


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
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            sign = -1 if name.endswith("_min") else 1
            tensors[name] = from_floats(sign * numbers.uniform(1, 2, buffer.shape or 1))
    weights = Weights(Checkpoint(tensors), Quantiser(None))
    return family_of(family).vision.build_tower(config, weights)
