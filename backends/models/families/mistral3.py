"""Mistral 3: Pixtral's vision tower in front of a language model of another family."""

from __future__ import annotations

from typing import Any

import numpy as np

from backends.contract.errors import UnsupportedModelError
from backends.models import ops
from backends.models.encoder import Encoder
from backends.models.families.idefics3 import build
from backends.models.family import Family, VisionSupport
from backends.models.layers import (
    GatedMlp,
    PreNormBlock,
    VisionAttention,
    embed_patches,
    find_scope,
    is_approximate_gelu,
)
from backends.models.ops import Linear, Op, RmsNorm
from backends.models.weights import Weights

_TOWER_EPSILON = 1e-5
_TOWER_NAMES = {
    "input_layernorm": "attention_norm",
    "self_attn": "attention",
    "out_proj": "o_proj",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
}


def build_tower(config: Any, weights: Weights) -> Encoder:
    vision = config.vision_config
    if config.vision_feature_layer not in (-1, vision.num_hidden_layers):
        raise UnsupportedModelError("vision_feature_layer must be the tower's last layer")
    width = vision.hidden_size
    tower = find_scope(weights, ["vision_tower"], "ln_pre.weight").renamed(**_TOWER_NAMES)

    patch_shape = (vision.num_channels, vision.patch_size, vision.patch_size)
    rows = embed_patches(tower, "patch_conv", width, *patch_shape, has_bias=False)
    rows = RmsNorm(rows, tower.norm("ln_pre", width), _TOWER_EPSILON)

    heads = vision.num_attention_heads
    attention = VisionAttention(heads, ops.Input("angles", width // heads), bias=False)
    mlp = GatedMlp(vision.intermediate_size, vision.hidden_act)
    block = PreNormBlock(attention, mlp, _TOWER_EPSILON)
    for index in range(vision.num_hidden_layers):
        rows = block(rows, tower / f"transformer.layers.{index}")

    projector = find_scope(weights, ["multi_modal_projector"], "norm.weight")
    return Encoder({"features": _project(config, projector, rows)})


def _project(config: Any, weights: Weights, patches: Op) -> Op:
    text = config.text_config
    normed = RmsNorm(patches, weights.norm("norm", patches.width), text.rms_norm_eps)
    merged = ops.MergeRows(normed, config.spatial_merge_size**2)
    # The merging layer takes one channel of all of a token's patches, and then the next.
    order = np.arange(merged.width, dtype=np.int32).reshape(-1, patches.width).T.ravel()
    merging = weights.matrix("patch_merger.merging_layer", patches.width, merged.width)
    tokens = Linear(ops.Columns(merged, order), merging)

    def linear(rows: Op, name: str) -> Op:
        bias = config.multimodal_projector_bias
        return Linear(rows, weights.matrix(name, text.hidden_size, rows.width, bias=bias))

    hidden = ops.Gelu(linear(tokens, "linear_1"), is_approximate_gelu(config.projector_hidden_act))
    return linear(hidden, "linear_2")


_VISION = VisionSupport(build_tower, "pixtral:PixtralProcessor", is_optional=True)
FAMILY = Family(build, vision=_VISION)
