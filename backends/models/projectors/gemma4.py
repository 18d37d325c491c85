"""Gemma 4's projectors: the one with a tower, and the unified model's, which has none."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from backends.models.projectors.layout import (
    BICUBIC,
    CHANNELS,
    ProjectorLayout,
    Settings,
    Tensors,
    colour_keys,
    colour_settings,
    shape_of,
    tower_keys,
    tower_settings,
)
from backends.weights.gguf.keys import Keys
from backends.weights.tensors import StoredTensor, computed

_PATCHES = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"
_USUAL_SCALE_FACTOR = 3
_USUAL_TOKENS = 280
# llama.cpp needs the key, and does not use it.
_IMAGE_SIZE = 224
_PLAIN_COLOURS = {"image_mean": 0, "image_std": 1}
_LINEARS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_IN_A_BLOCK = {
    **{f"{name}.linear": stored for name, stored in _LINEARS.items()},
    # For the ranges to which their inputs and outputs are clipped.
    **_LINEARS,
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_TOWER_NAMES = {
    **{f"layers.{{}}.{name}": f"v.blk.{{}}.{stored}" for name, stored in _IN_A_BLOCK.items()},
    "input_proj": "v.patch_embd",
    "position_embedding_table": _POSITIONS,
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    "embedding_projection": "mm.input_projection",
}
_UNIFIED_NAMES = {
    "patch_ln{}": "v.patch_norm.{}",
    "patch_dense": "v.patch_embd",
    "pos_embedding": _POSITIONS,
    "pos_norm": "v.patch_norm.3",
    "embedding_projection": "mm.input_projection",
}
# The unified model's tensors that have a value for each colour of each pixel.
_OF_PIXELS = (_PATCHES, "v.patch_norm.1.weight", "v.patch_norm.1.bias")


def _shared_settings(keys: Keys) -> Settings:
    return {
        "patch_size": keys.size("vision.patch_size"),
        "pooling_kernel_size": keys.size("vision.projector.scale_factor", _USUAL_SCALE_FACTOR),
        "rms_norm_eps": keys.required("vision.attention.layer_norm_epsilon", float),
    }


def _tower_settings(keys: Keys) -> Settings:
    vision = tower_settings(keys) | _shared_settings(keys)
    vision |= {
        "num_key_value_heads": vision["num_attention_heads"],
        "head_dim": shape_of(keys, "v.blk.0.attn_q_norm.weight")[-1],
        "position_embedding_size": shape_of(keys, _POSITIONS)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_max" in keys.file.tensors,
        "standardize": "v.std_bias" in keys.file.tensors,
    }
    return {"vision_config": vision}


def _unified_settings(keys: Keys) -> Settings:
    _, positions, width = shape_of(keys, _POSITIONS)
    sizes = {"mm_posemb_size": positions, "mm_embed_dim": width, "output_proj_dims": width}
    return {"vision_config": _shared_settings(keys) | sizes}


def _processor(keys: Keys) -> Settings:
    image = {"resample": BICUBIC, "max_soft_tokens": _USUAL_TOKENS}
    return {"image_processor": colour_settings(keys) | image}


def _adjust_text(text: Any, keys: Keys) -> None:
    """Set what no key states. Pictures are causal in the models with embeddings for each layer."""
    text.use_bidirectional_attention = None if text.hidden_size_per_layer_input else "vision"
    text.pad_token_id = 0


def _shared_keys(config: Any, image: Mapping[str, Any]) -> Settings:
    scale_factor = config.vision_config.pooling_kernel_size
    return colour_keys(_PLAIN_COLOURS | dict(image)) | {
        "vision.projector.scale_factor": scale_factor
    }


def _tower_keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    keys = tower_keys(vision, _IMAGE_SIZE, vision.rms_norm_eps)
    return keys | _shared_keys(config, image) | {"use_gelu": True}


def _unified_keys(config: Any, image: Mapping[str, Any]) -> Settings:
    vision = config.vision_config
    return _shared_keys(config, image) | {
        "vision.embedding_length": vision.mm_embed_dim,
        "vision.feed_forward_length": 0,
        "vision.block_count": 0,
        "vision.attention.head_count": 0,
        "vision.attention.layer_norm_epsilon": float(vision.rms_norm_eps),
        "vision.patch_size": vision.patch_size,
        "vision.image_size": _IMAGE_SIZE,
    }


def _by_colour(tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """Turn each row's [pixel, colour], as transformers has them, into a file's [colour, pixel]."""
    values = tensor.shape[-1]
    split = (-1, values // CHANNELS, CHANNELS)
    return computed(shape, lambda: tensor.floats().reshape(split).swapaxes(1, 2))


def _by_pixel(tensor: StoredTensor, values: int) -> StoredTensor:
    """Undo `_by_colour`, for rows of so many values."""
    shape = (tensor.shape[0], values) if len(tensor.shape) > 1 else (values,)
    if math.prod(shape) != math.prod(tensor.shape):
        raise ValueError(f"a tensor of {tensor.shape} does not fit the size of a patch")
    split = (-1, CHANNELS, values // CHANNELS)
    return computed(shape, lambda: tensor.floats().reshape(split).swapaxes(1, 2))


def _with_first_axes_swapped(tensor: StoredTensor) -> StoredTensor:
    first, second, width = tensor.shape
    return computed((second, first, width), lambda: tensor.floats().swapaxes(0, 1))


def _restore_tower(config: Any, tensors: Tensors) -> Tensors:
    values = CHANNELS * config.vision_config.patch_size**2
    return tensors | {_PATCHES: _by_pixel(tensors[_PATCHES], values)}


def _store_tower(config: Any, tensors: Tensors) -> Tensors:
    vision = config.vision_config
    shape = (vision.hidden_size, CHANNELS, vision.patch_size, vision.patch_size)
    return tensors | {_PATCHES: _by_colour(tensors[_PATCHES], shape)}


def _restore_unified(config: Any, tensors: Tensors) -> Tensors:
    values = CHANNELS * config.vision_config.model_patch_size**2
    reordered = {name: _by_pixel(tensors[name], values) for name in _OF_PIXELS}
    return tensors | reordered | {_POSITIONS: _with_first_axes_swapped(tensors[_POSITIONS])}


def _store_unified(config: Any, tensors: Tensors) -> Tensors:
    reordered = {name: _by_colour(tensors[name], tensors[name].shape) for name in _OF_PIXELS}
    return tensors | reordered | {_POSITIONS: _with_first_axes_swapped(tensors[_POSITIONS])}


_TOWER = ProjectorLayout(
    projector_type="gemma4v",
    model_types={"gemma4": "gemma4"},
    names=_TOWER_NAMES,
    placeholders={"image_token_id": "<|image|>", "video_token_id": "<|video|>"},
    delimiters=("<|image>", "<image|>"),
    markers={"image": "<|image|>", "video": "<|video|>"},
    settings=_tower_settings,
    processor=_processor,
    adjust_text=_adjust_text,
    restore=_restore_tower,
    keys=_tower_keys,
    store=_store_tower,
)
_UNIFIED = replace(
    _TOWER,
    projector_type="gemma4uv",
    model_types={"gemma4": "gemma4_unified"},
    names=_UNIFIED_NAMES,
    settings=_unified_settings,
    restore=_restore_unified,
    keys=_unified_keys,
    store=_store_unified,
)
LAYOUTS = (_TOWER, _UNIFIED)
