"""Llama 2 and 3, and their kin such as SmolLM2. Mistral's GGUF files are of this kind too."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from backends.models.decoder import Decoder
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_settings import bias_settings
from backends.models.gguf_statements import rope_divisors
from backends.models.layers import (
    GatedMlp,
    PreNormBlock,
    SelfAttention,
    language_model,
    layer_windows,
)
from backends.models.rope import head_size
from backends.models.weights import Weights
from backends.weights.gguf.rope_order import half_a_head_apart, side_by_side
from backends.weights.tensors import StoredTensor


def build(config: Any, weights: Weights) -> Decoder:
    bias = config.attention_bias
    attention = SelfAttention.of(config, weights, qkv_bias=bias, output_bias=bias)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act, config.mlp_bias)
    blocks = (
        PreNormBlock(replace(attention, window=window), mlp, config.rms_norm_eps)
        for window in layer_windows(config)
    )
    return language_model(config, weights, blocks)


def unpermute(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    """Undo llama.cpp's order of the rows of queries and keys.

    A tensor of a wrong shape is left for the check of shapes to name.
    """
    rotated = name.split(".")[-2] in ("q_proj", "k_proj")
    if not rotated or len(tensor.shape) > 2 or tensor.shape[0] % config.head_dim:
        return tensor
    return half_a_head_apart(tensor, config.head_dim)


def permute(config: Any, name: str, tensor: StoredTensor) -> StoredTensor:
    if name.split(".")[-2] not in ("q_proj", "k_proj"):
        return tensor
    return side_by_side(tensor, head_size(config))


SAVING = GgufSaving(
    store=permute,
    more_tensors=lambda config: rope_divisors(config.rope_parameters, head_size(config)),
)
FAMILY = Family(build, GgufLayout("llama", bias_settings, unpermute, saving=SAVING))
