"""Qwen2.5-VL. For text its three axes of position are equal, which makes it a plain Qwen2.

Most layers of its vision tower attend within square windows.
"""

from __future__ import annotations

from typing import Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.families import qwen2
from backends.models.families.qwen3_vl import TOWER_EPSILON, merger_mlp, with_fused_qkv
from backends.models.family import Family, GgufLayout, GgufSaving, VisionSupport, text_config
from backends.models.gguf_statements import decoder_keys, section_keys
from backends.models.layers import (
    GatedMlp,
    PreNormBlock,
    VisionAttention,
    embed_patches,
    find_scope,
)
from backends.models.weights import Weights

_USUAL_SECTIONS = (16, 24, 24)
_TOWER_NAMES = {
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def build(config: Any, weights: Weights) -> Decoder:
    return qwen2.build(text_config(config), weights)


def build_tower(config: Any, weights: Weights) -> Encoder:
    vision = config.vision_config
    width = vision.hidden_size
    scope = find_scope(weights, ["visual"], "merger.ln_q.weight")
    tower = with_fused_qkv(scope, width).renamed(**_TOWER_NAMES)

    size = vision.patch_size
    patch_shape = (vision.in_channels, vision.temporal_patch_size, size, size)
    rows = embed_patches(tower, "patch_embed.proj", width, *patch_shape, has_bias=False)

    angles = ops.Input("angles", width // vision.num_heads)
    windows = ops.Input("windows", 2)
    mlp = GatedMlp(vision.intermediate_size, vision.hidden_act, bias=True)
    for index in range(vision.depth):
        sees_all = index in vision.fullatt_block_indexes
        attention = VisionAttention(vision.num_heads, angles, None if sees_all else windows)
        rows = PreNormBlock(attention, mlp, TOWER_EPSILON)(rows, tower / f"blocks.{index}")

    merger = tower / "merger"
    normed = ops.RmsNorm(rows, merger.norm("ln_q", width), TOWER_EPSILON)
    tokens = ops.MergeRows(normed, vision.spatial_merge_size**2)
    return Encoder({"features": merger_mlp(tokens, merger, vision.out_hidden_size)})


def _gguf_keys(config: Any) -> dict[str, Any]:
    return decoder_keys(config) | section_keys(config, _USUAL_SECTIONS)


_GGUF = GgufLayout("qwen2vl", suffix="_text", saving=GgufSaving(_gguf_keys))
_VISION = VisionSupport(
    build_tower, "qwen2_5_vl:Qwen25VlProcessor", is_optional=True, usual_sections=_USUAL_SECTIONS
)
FAMILY = Family(build, _GGUF, _VISION)
