"""Mixtral: Mistral with a mixture of experts. Its GGUF files have Llama's architecture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from backends.models.decoder import Decoder
from backends.models.families.llama import unpermute
from backends.models.family import Family, GgufLayout
from backends.models.gguf_settings import expert_settings
from backends.models.layers import MixtureOfExperts, PreNormBlock, SelfAttention, language_model
from backends.models.weights import Weights

if TYPE_CHECKING:
    from backends.weights.gguf.keys import Keys

_EXPERT_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def build(config: Any, weights: Weights) -> Decoder:
    attention = SelfAttention.of(config, weights, window=config.sliding_window)
    mixture = MixtureOfExperts(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        config.hidden_act,
        renormalise=True,
    )
    weights = weights.renamed(**_EXPERT_NAMES)
    if weights.has("model.layers.0.block_sparse_moe.experts.0.w1.weight"):
        weights = weights.renamed(mlp="block_sparse_moe")
    block = PreNormBlock(attention, mixture, config.rms_norm_eps)
    return language_model(config, weights, [block] * config.num_hidden_layers)


def _gguf_settings(keys: Keys) -> dict[str, Any]:
    return expert_settings(keys, "num_local_experts")


_GGUF = GgufLayout("llama", _gguf_settings, unpermute, is_for_experts=True)
FAMILY = Family(build, _GGUF)
