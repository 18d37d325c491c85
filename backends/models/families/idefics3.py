"""Idefics3 and SmolVLM: a SigLIP vision tower in front of a language model of another family."""

from __future__ import annotations

from typing import Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.families import family_of
from backends.models.family import Family, VisionSupport, text_config
from backends.models.layers import VisionBlock, embed_patches, embed_positions, layer_norm
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    return family_of(text.model_type).build(text, weights)


def build_tower(config: Any, weights: Weights) -> Encoder:
    vision = config.vision_config
    width = vision.hidden_size
    tower = weights / "model.vision_model"

    patch_shape = (vision.num_channels, vision.patch_size, vision.patch_size)
    positions = (vision.image_size // vision.patch_size) ** 2
    rows = embed_patches(tower, "embeddings.patch_embedding", width, *patch_shape)
    rows = rows + embed_positions(tower, "embeddings.position_embedding", width, positions)

    block = VisionBlock(
        heads=vision.num_attention_heads,
        mlp_width=vision.intermediate_size,
        activation=vision.hidden_act,
        epsilon=vision.layer_norm_eps,
    )
    for index in range(vision.num_hidden_layers):
        rows = block(rows, tower / f"encoder.layers.{index}")
    rows = layer_norm(rows, tower / "post_layernorm", vision.layer_norm_eps)

    # The pixel shuffle.
    tokens = ops.MergeRows(rows, config.scale_factor**2)
    connector = weights / "model.connector.modality_projection"
    projection = connector.matrix("proj", config.text_config.hidden_size, tokens.width)
    return Encoder({"features": ops.Linear(tokens, projection)})


FAMILY = Family(build, vision=VisionSupport(build_tower, "smolvlm:SmolVlmProcessor"))
