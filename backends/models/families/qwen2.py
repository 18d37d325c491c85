"""Qwen2 and Qwen2.5: biases on queries, keys and values, and windows in some layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.layers import (
    GatedMlp,
    PreNormBlock,
    SelfAttention,
    language_model,
    layer_windows,
)
from backends.models.weights import Weights


def build(config: Any, weights: Weights) -> Decoder:
    attention = SelfAttention.of(config, weights, qkv_bias=True)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)
    blocks = (
        PreNormBlock(replace(attention, window=window), mlp, config.rms_norm_eps)
        for window in layer_windows(config)
    )
    return language_model(config, weights, blocks)


FAMILY = Family(build, GgufLayout("qwen2", saving=GgufSaving()))
