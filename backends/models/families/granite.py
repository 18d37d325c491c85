"""Granite: Llama's block, with factors on the embedding, scores, residuals and logits."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.contract.errors import StartupError
from backends.models.decoder import Decoder
from backends.models.families.llama import permute, unpermute
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_settings import bias_settings, head_dim
from backends.models.gguf_statements import decoder_keys
from backends.models.layers import (
    DecoderBuilder,
    GatedMlp,
    Layer,
    PreNormBlock,
    SelfAttention,
    layer_windows,
)
from backends.models.portable import inverse_root
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def attention_of(config: Any, weights: Weights, *, rotates: bool = True) -> SelfAttention:
    bias = config.attention_bias
    scale = config.attention_multiplier
    return SelfAttention.of(
        config, weights, rotates=rotates, qkv_bias=bias, output_bias=bias, scale=scale
    )


def block_of(config: Any, mixer: Layer, mlp: Layer, mixer_name: str = "self_attn") -> Layer:
    return PreNormBlock(mixer, mlp, config.rms_norm_eps, mixer_name, config.residual_multiplier)


def decoder_of(config: Any, weights: Weights, blocks: list[Layer]) -> Decoder:
    builder = DecoderBuilder(config, weights)
    rows = builder.apply_blocks(builder.embed(config.embedding_multiplier), blocks)
    return builder.finish(rows, config.rms_norm_eps, scale=1 / config.logits_scaling)


def build(config: Any, weights: Weights) -> Decoder:
    attention = attention_of(config, weights)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act, config.mlp_bias)
    windows = layer_windows(config)
    blocks = [block_of(config, replace(attention, window=window), mlp) for window in windows]
    return decoder_of(config, weights, blocks)


def has_rope(keys: Keys) -> bool:
    # For Granite's architectures, llama.cpp takes the key to say whether there is a rope at all.
    return keys.optional("rope.scaling.finetuned", bool) is not False


def gguf_settings(keys: Keys) -> dict[str, Any]:
    if not has_rope(keys):
        raise StartupError(f"{keys.file.path} is a Granite without a rope, which is not supported")
    return factor_settings(keys)


def factor_settings(keys: Keys) -> dict[str, Any]:
    scale = keys.optional("attention.scale", float) or inverse_root(head_dim(keys))
    return bias_settings(keys) | {
        "attention_multiplier": scale,
        "embedding_multiplier": keys.optional("embedding_scale", float) or 1.0,
        "residual_multiplier": keys.optional("residual_scale", float) or 1.0,
        "logits_scaling": keys.optional("logit_scale", float) or 1.0,
    }


def gguf_keys(config: Any) -> dict[str, Any]:
    return decoder_keys(config) | {
        "attention.scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": float(config.logits_scaling),
    }


_SAVING = GgufSaving(gguf_keys, permute)
FAMILY = Family(build, GgufLayout("granite", gguf_settings, unpermute, saving=_SAVING))
