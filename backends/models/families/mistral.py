"""Mistral: Llama's block without biases, with one window for all layers."""

from __future__ import annotations

from typing import Any

from backends.models.decoder import Decoder
from backends.models.family import Family
from backends.models.layers import GatedMlp, PreNormBlock, SelfAttention, language_model
from backends.models.ops import QueryGrowth
from backends.models.weights import Weights


def build(config: Any, weights: Weights, growth: QueryGrowth | None = None) -> Decoder:
    attention = SelfAttention.of(config, weights, window=config.sliding_window, growth=growth)
    mlp = GatedMlp(config.intermediate_size, config.hidden_act)
    block = PreNormBlock(attention, mlp, config.rms_norm_eps)
    return language_model(config, weights, [block] * config.num_hidden_layers)


FAMILY = Family(build, saved_as="llama")
