"""Qwen3-VL. For text its three axes of position are equal, which makes it a plain Qwen3. The
encoder's deeper levels of features are added after the first layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from backends.models.decoder import Decoder
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, text_config
from backends.models.layers import GatedMlp, Layer, PreNormBlock, language_model
from backends.models.ops import ApplyFeatures, Op
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    text, vision = text_config(config), getattr(config, "vision_config", None)
    levels = len(vision.deepstack_visual_indexes) if vision else 0
    mlp = GatedMlp(text.intermediate_size, text.hidden_act)
    block = PreNormBlock(normed_attention(text, weights), mlp, text.rms_norm_eps)

    def with_features(level: int, rows: Op, weights: Weights) -> Op:
        return ApplyFeatures(block(rows, weights), level)

    blocks: list[Layer] = [
        partial(with_features, index + 1) if index < levels else block
        for index in range(text.num_hidden_layers)
    ]
    return language_model(text, weights, blocks)


FAMILY = Family(build, encoder="qwen3_vl:Qwen3Vl")
