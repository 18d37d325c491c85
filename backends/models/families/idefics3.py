"""Idefics3 and SmolVLM: a SigLIP vision tower in front of a language model of another family."""

from __future__ import annotations

from typing import Any

from backends.models import ops
from backends.models.decoder import Decoder
from backends.models.encoder import Encoder
from backends.models.families import family_of
from backends.models.family import Family, VisionSupport, text_config
from backends.models.layers import siglip
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    text = text_config(config)
    return family_of(text.model_type).build(text, weights)


def build_tower(config: Any, weights: Weights) -> Encoder:
    rows = siglip(config.vision_config, weights / "model.vision_model")
    # The pixel shuffle.
    tokens = ops.MergeRows(rows, config.scale_factor**2)
    connector = weights / "model.connector.modality_projection"
    projection = connector.matrix("proj", config.text_config.hidden_size, tokens.width)
    return Encoder({"features": ops.Linear(tokens, projection)})


FAMILY = Family(build, vision=VisionSupport(build_tower, "smolvlm:SmolVlmProcessor"))
