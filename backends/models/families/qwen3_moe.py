"""Qwen3 with a mixture of experts in place of the MLP of all or some layers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.families.qwen3 import normed_attention
from backends.models.family import Family, GgufLayout, GgufSaving
from backends.models.gguf_settings import bias_settings, expert_settings
from backends.models.gguf_statements import decoder_keys, expert_keys
from backends.models.layers import GatedMlp, Layer, MixtureOfExperts, PreNormBlock, language_model
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys


def blocks_of(config: Any, weights: Weights, *, renormalise: bool) -> list[Layer]:
    attention = replace(normed_attention(config, weights), window=config.sliding_window)
    dense = GatedMlp(config.intermediate_size, config.hidden_act)
    sparse = MixtureOfExperts(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.hidden_act,
        renormalise,
    )

    def block(index: int) -> Layer:
        is_between_sparse = (index + 1) % config.decoder_sparse_step != 0
        is_dense = is_between_sparse or index in (config.mlp_only_layers or ())
        return PreNormBlock(attention, dense if is_dense else sparse, config.rms_norm_eps)

    return list(map(block, range(config.num_hidden_layers)))


def build(config: Any, weights: Weights) -> Decoder:
    blocks = blocks_of(config, weights, renormalise=config.norm_topk_prob)
    return language_model(config, weights, blocks)


def gguf_settings(keys: Keys) -> dict[str, Any]:
    return bias_settings(keys) | expert_settings(keys) | {"norm_topk_prob": True}


def _gguf_keys(config: Any) -> dict[str, Any]:
    return decoder_keys(config) | expert_keys(config, config.num_experts_per_tok)


FAMILY = Family(build, GgufLayout("qwen3moe", gguf_settings, saving=GgufSaving(_gguf_keys)))
