"""SmolLM3: Llama's block, with no rotary positions in some layers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.families.llama import SAVING, unpermute
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import bias_settings
from backends.models.layers import (
    GatedMlp,
    Layer,
    PreNormBlock,
    SelfAttention,
    language_model,
    layer_windows,
)
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def build(config: Any, weights: Weights) -> Decoder:
    bias = config.attention_bias
    attention = SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act, config.mlp_bias)

    def block(index: int, window: int | None) -> Layer:
        # Against its name, the list has 1 for the layers that do rotate.
        rope = attention.rope if config.no_rope_layers[index] else None
        return PreNormBlock(replace(attention, rope=rope, window=window), mlp, config.rms_norm_eps)

    blocks = (block(index, window) for index, window in enumerate(layer_windows(config)))
    return language_model(config, weights, blocks)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    # No key names the layers without positions: llama.cpp takes every fourth.
    return bias_settings(keys) | {"no_rope_layer_interval": 4}


FAMILY = Family(build, GgufLayout("smollm3", _gguf_settings, unpermute, saving=SAVING))
