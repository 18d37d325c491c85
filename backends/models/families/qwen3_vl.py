"""Qwen3-VL. For text its three axes of position are equal, which makes it a plain Qwen3.

Some layers of its vision tower give further levels of features (DeepStack), which are added after
the decoder's first layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, GgufLayout, GgufSaving, VisionSupport, text_config
from backends.models.gguf_settings import bias_settings
from backends.models.gguf_statements import decoder_keys, section_keys
from backends.models.layers import (
    GatedMlp,
    Layer,
    PreNormBlock,
    VisionBlock,
    dense,
    embed_patches,
    embed_positions,
    language_model,
    layer_norm,
)
from backends.models.ops import Op
from backends.models.weights import Weights, parts_of

PROCESSOR = "qwen3_vl:Qwen3VlProcessor"
_USUAL_SECTIONS = (24, 20, 20)
TOWER_EPSILON = 1e-6
_TOWER_NAMES = {
    "layer_norm1": "norm1",
    "layer_norm2": "norm2",
    "fc1": "linear_fc1",
    "fc2": "linear_fc2",
}


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    mlp = GatedMlp(text.intermediate_size, text.hidden_act)
    block = PreNormBlock(normed_attention(text, weights), mlp, text.rms_norm_eps)
    return with_deepstack(config, weights, [block] * text.num_hidden_layers)


def with_deepstack(config: Any, weights: Weights, blocks: list[Layer]) -> Decoder:
    """Return the decoder of these blocks, with features added after its first ones."""

    def with_features(level: int, block: Layer, rows: Op, weights: Weights) -> Op:
        return ops.ApplyFeatures(block(rows, weights), level)

    levels = len(_deepstack_layers(config))
    first = [
        partial(with_features, index + 1, block) for index, block in enumerate(blocks[:levels])
    ]
    return language_model(text_config(config), weights, [*first, *blocks[levels:]])


def _deepstack_layers(config: Any) -> list[int]:
    """Return the tower's layers whose features the decoder takes."""
    if getattr(config, "vision_config", None) is None:
        return []
    layers = sorted(config.vision_config.deepstack_visual_indexes)
    return layers[: config.text_config.num_hidden_layers]


def build_tower(config: Any, weights: Weights, deepstack_layers: Sequence[int] = ()) -> Encoder:
    vision = config.vision_config
    width = vision.hidden_size
    tower = with_fused_qkv(weights / "model.visual", width).renamed(**_TOWER_NAMES)

    size = vision.patch_size
    patch_shape = (vision.in_channels, vision.temporal_patch_size, size, size)
    rows = embed_patches(tower, "patch_embed.proj", width, *patch_shape)
    rows = rows + embed_positions(tower, "pos_embed", width, vision.num_position_embeddings)

    block = VisionBlock(
        heads=vision.num_heads,
        mlp_width=vision.intermediate_size,
        activation=vision.hidden_act,
        epsilon=TOWER_EPSILON,
        angles=ops.Input("angles", width // vision.num_heads),
    )
    patches_per_token = vision.spatial_merge_size**2
    deepstack = {}
    for index in range(vision.depth):
        rows = block(rows, tower / f"blocks.{index}")
        if index in deepstack_layers:
            number = vision.deepstack_visual_indexes.index(index)
            merger = tower / f"deepstack_merger_list.{number}"
            merged = ops.MergeRows(rows, patches_per_token)
            normed = layer_norm(merged, merger / "norm", TOWER_EPSILON)
            deepstack[f"deepstack.{number}"] = merger_mlp(normed, merger, vision.out_hidden_size)

    # Unlike those, the last merger norms each patch before it merges them.
    merger = tower / "merger"
    merged = ops.MergeRows(layer_norm(rows, merger / "norm", TOWER_EPSILON), patches_per_token)
    return Encoder({"features": merger_mlp(merged, merger, vision.out_hidden_size), **deepstack})


def with_fused_qkv(tower: Weights, width: int) -> Weights:
    """Return a tower's scope with the names that Qwen gives its attention."""
    qkv = parts_of("qkv", q_proj=width, k_proj=width, v_proj=width)
    return tower.renamed(self_attn="attn", out_proj="proj").split(**qkv)


def merger_mlp(tokens: Op, weights: Weights, width: int) -> Op:
    return dense(ops.Gelu(dense(tokens, weights, "fc1", tokens.width)), weights, "fc2", width)


def _build_tower_with_deepstack(config: Any, weights: Weights) -> Encoder:
    return build_tower(config, weights, _deepstack_layers(config))


def gguf_keys(config: Any) -> dict[str, Any]:
    return decoder_keys(config) | section_keys(config, _USUAL_SECTIONS)


_GGUF = GgufLayout("qwen3vl", bias_settings, suffix="_text", saving=GgufSaving(gguf_keys))
VISION = VisionSupport(_build_tower_with_deepstack, PROCESSOR, usual_sections=_USUAL_SECTIONS)
FAMILY = Family(build, _GGUF, VISION)
