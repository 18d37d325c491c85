"""Mistral 3's projector."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from backends.models.projectors.layout import (
    BICUBIC,
    ProjectorLayout,
    Settings,
    Tensors,
    colour_keys,
    colour_settings,
    tower_keys,
    tower_settings,
)
from backends.weights.gguf.keys import Keys
from backends.weights.gguf.rope_order import half_a_head_apart, side_by_side
from backends.weights.tensors import StoredTensor

_EPSILON = 1e-5
_USUAL_THETA = 1e4
_NAMES = {
    "patch_conv": "v.patch_embd",
    "ln_pre": "v.pre_ln",
    "layers.{}.attention_norm": "v.blk.{}.ln1",
    "layers.{}.attention.q_proj": "v.blk.{}.attn_q",
    "layers.{}.attention.k_proj": "v.blk.{}.attn_k",
    "layers.{}.attention.v_proj": "v.blk.{}.attn_v",
    "layers.{}.attention.o_proj": "v.blk.{}.attn_out",
    "layers.{}.ffn_norm": "v.blk.{}.ln2",
    "layers.{}.feed_forward.gate_proj": "v.blk.{}.ffn_gate",
    "layers.{}.feed_forward.up_proj": "v.blk.{}.ffn_up",
    "layers.{}.feed_forward.down_proj": "v.blk.{}.ffn_down",
    "multi_modal_projector.norm": "mm.input_norm",
    "patch_merger.merging_layer": "mm.patch_merger",
    "linear_{}": "mm.{}",
}


def _settings(keys: Keys) -> Settings:
    theta = keys.optional("rope.freq_base", float) or _USUAL_THETA
    vision = tower_settings(keys) | {
        "model_type": "pixtral",
        "image_size": keys.size("vision.image_size"),
        "hidden_act": "gelu" if keys.optional("use_gelu", bool) else "silu",
        "rope_parameters": {"rope_type": "axial", "rope_theta": theta},
    }
    return {
        "vision_config": vision,
        "spatial_merge_size": keys.size("vision.spatial_merge_size", 1),
        "multimodal_projector_bias": "mm.1.bias" in keys.file.tensors,
    }


def _processor(keys: Keys) -> Settings:
    longest_edge = keys.size("vision.preproc_image_size", keys.size("vision.image_size"))
    image = {"size": {"longest_edge": longest_edge}, "resample": BICUBIC}
    return {"image_processor": colour_settings(keys) | image}


def _keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    own = {
        "use_silu" if vision.hidden_act == "silu" else "use_gelu": True,
        "vision.spatial_merge_size": config.spatial_merge_size,
        "rope.freq_base": float(vision.rope_parameters["rope_theta"]),
    }
    return tower_keys(vision, vision.image_size, _EPSILON) | colour_keys(image) | own


def _reordered(
    reorder: Callable[[StoredTensor, int], StoredTensor], config: Any, tensors: Tensors
) -> Tensors:
    head_dim = config.vision_config.hidden_size // config.vision_config.num_attention_heads
    rotated = [name for name in tensors if name.endswith(("attn_q.weight", "attn_k.weight"))]
    return tensors | {name: reorder(tensors[name], head_dim) for name in rotated}


_PIXTRAL = ProjectorLayout(
    projector_type="pixtral",
    model_types={"llama": "mistral3", "mistral3": "mistral3"},
    names=_NAMES,
    placeholders={"image_token_index": "[IMG]"},
    delimiters=("[IMG_BREAK]", "[IMG_END]"),
    markers={"image": "[IMG]"},
    settings=_settings,
    processor=_processor,
    restore=partial(_reordered, half_a_head_apart),
    keys=_keys,
    store=partial(_reordered, side_by_side),
    embeddings={"v.token_embd.img_break": "[IMG_BREAK]"},
)
LAYOUTS = (_PIXTRAL,)
