"""Qwen3: each head's query and key are normed."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout
from backends.models.layers import (
    GatedMlp,
    PreNormBlock,
    SelfAttention,
    language_model,
    layer_windows,
)
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def normed_attention(config: Any, weights: Weights) -> SelfAttention:
    bias, epsilon = config.attention_bias, config.rms_norm_eps
    return SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias, norm_epsilon=epsilon)


def build(config: Any, weights: Weights) -> Decoder:
    attention = normed_attention(config, weights)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)
    blocks = (
        PreNormBlock(replace(attention, window=window), mlp, config.rms_norm_eps)
        for window in layer_windows(config)
    )
    return language_model(config, weights, blocks)


def gguf_bias(keys: Keys) -> dict[str, Any]:
    return {"attention_bias": keys.has_tensor("model.layers.0.self_attn.q_proj.bias")}


FAMILY = Family(build, GgufLayout("qwen3", gguf_bias))
